# SimPO with LoRA. It compares means over tokens, which need a far larger beta than sums do.
extends: dpo
objective:
  type: cpo
  loss_type: simpo
  cpo_alpha: 0
  beta: 2.5
  simpo_gamma: 1
