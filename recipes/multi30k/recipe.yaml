# English to German on Multi30k, 29,000 image captions. `python fetch.py` downloads them.
extends: [transformer-small, adam-noam]
seed: 1
report_every: 100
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

training:
  model_path: runs/multi30k
  train_steps: 1500
  valid_steps: 500
  save_checkpoint_steps: 500
  keep_checkpoint: 2
  num_workers: 1
  batch_type: tokens
  batch_size: 2048
  valid_batch_size: 2048
  micro_batches_per_step: 1
  learning_rate: 0.7
  warmup_steps: 400
  label_smoothing: 0.1
  average_decay: 0.005
