# Distillation with LoRA on the student's own samples, by the reverse KL divergence.
extends: [lora, distill]
objective:
  lmbda: 1
  beta: 1
  max_completion_length: 256
training:
  learning_rate: 0.0001
