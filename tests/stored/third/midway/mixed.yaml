seed: 5
report_every: 5
transforms:
- normalize
- clean
- sentencepiece
- tokendrop
- filtertoolong
src_vocab_size: 32
share_vocab: true
transforms_configs:
  clean:
    same_word: false
  tokendrop:
    tokendrop_temperature: 3
data:
  main:
    path_src: train.src
    path_tgt: train.tgt
    weight: 2
    penn: false
  back:
    path_src: train.tgt
    path_tgt: train.src
  valid:
    path_src: valid.src
    path_tgt: valid.tgt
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
  train_steps: 80
  warmup_steps: 4
  valid_steps: 10
  save_checkpoint_steps: 60
  decay_method: linear
  epochs: 21
  early_stopping_criteria: bleu
  model_path: mixed
inference:
  beam_size: 2
  max_length: 20
