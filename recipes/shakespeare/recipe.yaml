# A language model on 1.1 MB of Shakespeare, as running text. `python fetch.py` downloads it.
extends: [lm-tiny, adamw-cosine]
seed: 1

data:
  shakespeare:
    path_txt: ${TRAINKIT_DATA:-data}/shakespeare/input.txt* # plain or compressed
    valid_fraction: 0.1

transforms: [sentencepiece]
transforms_configs:
  sentencepiece:
    model_type: bpe
    character_coverage: 1.0
src_vocab_size: 1024

training:
  model_path: runs/shakespeare
  epochs: 4
  valid_steps: 200
  keep_checkpoint: 2
  num_workers: 1
  context_length: 256
  batch_size: 8
  valid_batch_size: 16
  micro_batches_per_step: 1
  learning_rate: 0.002

inference:
  top_k: 40
  temperature: 0.8
  max_length: 120
