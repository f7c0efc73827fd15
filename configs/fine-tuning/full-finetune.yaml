# Trains every weight of the model that `training.train_from` names, for one epoch.
training:
  reset_optim: all
  compute_dtype: auto
  optim: adamw
  learning_rate: 0.00002
  decay_method: cosine
  warmup_ratio: 0.05
  max_grad_norm: 1
  normalization: tokens
  epochs: 1
  batch_size: 8
  valid_batch_size: 8
  num_workers: 0
  valid_steps: 200
  save_checkpoint_steps: 200
  keep_checkpoint: 2
