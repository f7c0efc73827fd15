# KTO with LoRA. Its baseline is a mean over the step, so a step has 16 examples.
extends: dpo
objective:
  type: kto
training:
  micro_batches_per_step: 2
