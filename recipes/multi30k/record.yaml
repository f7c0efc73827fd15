# As good a model as the 29,000 pairs give within two hours: small, and regularized by R-Drop.
extends: recipe.yaml
report_every: 100
src_vocab_size: 6000

objective: { type: rdrop, alpha: 3 }

inference: { alpha: 1.4 }

model: { layers: 4, hidden_size: 128, transformer_ff: 512 }

training:
  model_path: runs/record
  train_steps: 6000 # about 27 passes over the data
  valid_steps: 1000
  save_checkpoint_steps: 1000
  keep_checkpoint: 2
  learning_rate: 0.007
  dropout: 0.2
  activation_dropout: 0
  compute_dtype: bf16 # On a processor without bf16 instructions, fp32 is faster.
  log_attention_entropy: false
