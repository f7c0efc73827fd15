# DPO with LoRA on the model that `training.train_from` names, at 8 pairs a step.
extends: lora
objective:
  type: dpo
training:
  learning_rate: 0.00005
