# GRPO with LoRA, on 8 samples for each of 4 prompts a step. A recipe adds `objective.rewards`.
extends: lora
report_every: 5
objective:
  type: grpo
  max_completion_length: 256
training:
  learning_rate: 0.0001
  batch_size: 4
  valid_batch_size: 32
  valid_steps: 50
  save_checkpoint_steps: 50
