# AdamW that warms up over the first 5% of the run, and then falls along a cosine.
training:
  optim: adamw
  adam_beta2: 0.95
  weight_decay: 0.1
  learning_rate: 0.001
  decay_method: cosine
  warmup_ratio: 0.05
  max_grad_norm: 1
  normalization: tokens
