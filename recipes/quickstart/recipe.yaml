# Spell out numbers: 4217 -> four thousand two hundred seventeen. It needs no download.
seed: 1
report_every: 100
valid_metrics: [BLEU]

data:
  numbers: {path_src: train.digits, path_tgt: train.words}
  valid: {path_src: valid.digits, path_tgt: valid.words}

# No model file is named, so `train` builds one for each side, in the run folder.
transforms: [sentencepiece]
transforms_configs:
  sentencepiece:
    model_type: bpe
    character_coverage: 1.0
    user_defined_symbols: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9] # each digit stays a token of its own
src_vocab_size: 32
tgt_vocab_size: 256

model:
  architecture: transformer
  layers: 2
  hidden_size: 64
  heads: 4
  transformer_ff: 256

training:
  model_path: run
  train_steps: 800
  valid_steps: 400
  keep_checkpoint: 1
  num_workers: 0
  batch_type: tokens
  batch_size: 512
  valid_batch_size: 2048
  micro_batches_per_step: 2
  normalization: tokens
  optim: adamw
  adam_beta2: 0.98
  learning_rate: 0.003
  decay_method: linear
  warmup_steps: 80
  max_grad_norm: 1
  dropout: 0
  attention_dropout: 0
  param_init_method: xavier_uniform
