# A language model of the Llama kind for one GPU: 76 million parameters and one shared table.
extends: lm-tiny
model:
  layers: 12
  hidden_size: 768
  heads: 12
  heads_kv: 4
  transformer_ff: 2048
