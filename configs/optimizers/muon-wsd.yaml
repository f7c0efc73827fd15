# Muon on the blocks' matrices and AdamW on the rest. The rate warms up, holds, and falls straight to 0.
training:
  optim: muon
  adam_beta2: 0.95
  weight_decay: 0.1
  learning_rate: 0.003
  decay_method: wsd
  warmup_ratio: 0.05
  max_grad_norm: 1
  normalization: tokens
