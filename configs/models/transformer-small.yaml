# A translation model for tens of thousands of sentence pairs: 5.5 million parameters and one shared table.
share_vocab: true
model:
  architecture: transformer
  layers: 3
  hidden_size: 256
  heads: 4
  transformer_ff: 1024
  share_embeddings: true
  share_decoder_embeddings: true
training:
  param_init_method: xavier_uniform
  dropout: 0.1
  attention_dropout: 0.1
