# A language model of the Llama kind that trains on a laptop: 1.6 million parameters and one shared table.
model:
  architecture: transformer_lm
  layers: 4
  hidden_size: 192
  heads: 4
  heads_kv: 2
  transformer_ff: 512
  layer_norm: rms
  mlp_activation_fn: gated-silu
  position_encoding_type: Rotary
  share_decoder_embeddings: true
  generator_bias: false
training:
  compute_dtype: auto
  param_init_method: normal
  param_init: 0.02
  dropout: 0
  attention_dropout: 0
