# Fine-tunes T5-small, which runs on the transformers back end. `python fetch.py` downloads the data.
extends: full-finetune
seed: 1
report_every: 10

data:
  multi30k:
    path_src: ${TRAINKIT_DATA:-data}/multi30k/train.en.gz
    path_tgt: ${TRAINKIT_DATA:-data}/multi30k/train.de.gz
  valid:
    path_src: ${TRAINKIT_DATA:-data}/multi30k/val.en.gz
    path_tgt: ${TRAINKIT_DATA:-data}/multi30k/val.de.gz

transforms: [prefix, huggingface_tokenize]
transforms_configs:
  prefix:
    src_prefix: "translate English to German:"

training:
  train_from: google-t5/t5-small
  model_path: runs/t5-small
  train_steps: 120 # 3,840 of the 29,000 pairs
  epochs: null
  batch_size: 32
  valid_batch_size: 64
  learning_rate: 0.0005

inference:
  beam_size: 1
