# CPO with LoRA, at ALMA-R's rate. It needs no reference model.
extends: lora
objective:
  type: cpo
training:
  learning_rate: 0.0001
