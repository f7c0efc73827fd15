# Adam with a warm-up and an inverse square root. The rate does not depend on the run's length.
training:
  optim: adam
  adam_beta2: 0.98
  learning_rate: 1.0
  decay_method: noam
  warmup_steps: 4000
  max_grad_norm: 0
  normalization: tokens
