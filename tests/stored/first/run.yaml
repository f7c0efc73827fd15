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
model:
  layers: 1
  hidden_size: 8
  heads: 2
  transformer_ff: 8
  mlp_activation_fn: gelu
  layer_norm: rms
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
  param_init_method: xavier_uniform
  train_steps: 150
  model_path: run
