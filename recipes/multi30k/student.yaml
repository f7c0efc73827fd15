# A model of a third of the size, trained alone.
extends: recipe.yaml

model: { hidden_size: 128, transformer_ff: 512 }

training:
  model_path: runs/student
  learning_rate: 0.008
