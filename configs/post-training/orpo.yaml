# ORPO with LoRA: supervised training and preferences at once, with no reference model.
extends: cpo
objective:
  type: orpo
