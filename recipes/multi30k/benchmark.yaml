# The workload on which `scripts/benchmark translation` compares trainkit with eole.
# It uses only keys that both read alike, and runs in a folder that holds the unpacked Multi30k files.
seed: 1234
report_every: 20
save_data: samples # eole requires it
overwrite: true

data:
  corpus_1: {path_src: train.en, path_tgt: train.de}
  valid: {path_src: val.en, path_tgt: val.de}
transforms: [sentencepiece]
transforms_configs:
  sentencepiece: {src_subword_model: spm8k.model, tgt_subword_model: spm8k.model}
share_vocab: true
src_vocab: spm8k.counts
src_vocab_size: 8000

model:
  architecture: transformer
  layers: 3
  hidden_size: 256
  transformer_ff: 1024
  heads: 4
  share_embeddings: true
  share_decoder_embeddings: true
  embeddings: {word_vec_size: 256, position_encoding_type: SinusoidalInterleaved}

training:
  # Batches
  batch_type: tokens
  batch_size: 2048
  valid_batch_size: 2048
  bucket_size: 29000
  num_workers: 0
  # Updates
  compute_dtype: fp32
  param_init_method: xavier_uniform
  optim: adam
  adam_beta2: 0.98
  decay_method: noam
  learning_rate: 0.7
  warmup_steps: 500
  max_grad_norm: 0
  normalization: tokens
  label_smoothing: 0.1
  dropout: [0.1]
  attention_dropout: [0.1]
  # The run
  model_path: run
  train_steps: 2000
  valid_steps: 500
  save_checkpoint_steps: 1000
  log_attention_entropy: false
