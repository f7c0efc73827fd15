# A translation model for millions of sentence pairs: 44 million parameters and one shared table.
extends: transformer-small
model:
  layers: 6
  hidden_size: 512
  heads: 8
  transformer_ff: 2048
