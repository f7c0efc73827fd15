seed: 5
report_every: 1000
data:
  main:
    path_src: train.src
    path_tgt: train.tgt
  valid:
    path_src: valid.src
    path_tgt: valid.tgt
inference:
  max_length: 6
  beam_size: 2
  min_length: 1
training:
  device: cpu
  num_workers: 0
  batch_size: 16
  micro_batches_per_step: 2
  normalization: tokens
  optim: adamw
  adam_eps: 0.001
  learning_rate: 0.02
  dropout: 0
  attention_dropout: 0
  log_attention_entropy: false
  train_from: run
  reset_optim: all
  lora_layers:
  - linear_values
  - down_proj
  lora_rank: 2
  train_steps: 10
  model_path: adapter
