# A reward model, as LoRA and a new `score` layer.
extends: lora
objective:
  type: reward
training:
  learning_rate: 0.0002
