# `lm-small` as a mixture of experts, of which a token uses 2 of 8: 245 million parameters and one shared
# table, at the arithmetic of 76 million.
extends: lm-small
model:
  num_experts: 8
  num_experts_per_tok: 2
  moe_transformer_ff: 1024
