# Matrix products in bf16 on weights kept in fp32. It is only faster on hardware with bf16 units.
training:
  compute_dtype: bf16
  use_amp: true
