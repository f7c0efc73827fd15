# GRPO on all the weights of the model of recipe.yaml, with sentence chrF as the reward.
extends: grpo
seed: 1
valid_metrics: [BLEU, CHRF]

data:
  multi30k:
    path_src: ${TRAINKIT_DATA:-data}/multi30k/train.en.gz
    path_tgt: ${TRAINKIT_DATA:-data}/multi30k/train.de.gz
  valid:
    path_src: ${TRAINKIT_DATA:-data}/multi30k/val.en.gz
    path_tgt: ${TRAINKIT_DATA:-data}/multi30k/val.de.gz

objective:
  rewards: chrf
  max_completion_length: 64
  temperature: 0.6 # At 1, label smoothing makes about one token in ten a random one.

training:
  train_from: runs/multi30k
  model_path: runs/grpo
  lora_layers: []
  train_steps: 100
  valid_steps: 100
  batch_size: 16
