# GRPO on SmolLM2-135M-Instruct, to name the largest of three numbers. `python fetch.py` writes the questions.
extends: grpo
seed: 1

data:
  questions: { path: train.jsonl }
  valid: { path: valid.jsonl }

objective:
  rewards: final_number
  max_completion_length: 32

training:
  train_from: HuggingFaceTB/SmolLM2-135M-Instruct
  model_path: runs/largest-number
  train_steps: 80
  valid_steps: 20
