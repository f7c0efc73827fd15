# LoRA on a mixture of experts: Granite 3.1, which uses 0.4 of its 1.3 billion weights for each token.
extends: recipe.yaml

data:
  gsm8k: { valid_fraction: 0.002 }

training:
  train_from: ibm-granite/granite-3.1-1b-a400m-instruct
  model_path: runs/gsm8k-experts
  train_steps: 6
  lora_rank: 8
  lora_alpha: 16
