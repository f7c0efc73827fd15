# English to German on Multi30k, 29,000 image captions. `python fetch.py` downloads them.
extends: [transformer-small, muon-wsd]
seed: 1
report_every: 20
valid_metrics: [BLEU, CHRF]

data:
  multi30k:
    path_src: ${TRAINKIT_DATA:-data}/multi30k/train.en.gz
    path_tgt: ${TRAINKIT_DATA:-data}/multi30k/train.de.gz
  valid:
    path_src: ${TRAINKIT_DATA:-data}/multi30k/val.en.gz
    path_tgt: ${TRAINKIT_DATA:-data}/multi30k/val.de.gz

transforms: [sentencepiece]
transforms_configs:
  sentencepiece:
    character_coverage: 1.0
src_vocab_size: 8000

model:
  position_encoding_type: Rotary

training:
  model_path: runs/multi30k
  train_steps: 540 # about two and a half passes over the data
  num_workers: 0
  batch_type: tokens
  batch_size: 2048
  valid_batch_size: 2048
  micro_batches_per_step: 1
  learning_rate: 0.005
  cooldown_ratio: 0.7
  label_smoothing: 0.1
  dropout: 0.05
  attention_dropout: 0
