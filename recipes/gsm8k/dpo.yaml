# DPO on SmolLM2-135M-Instruct: GSM8K's answers against its own wrong ones. `python pairs.py` makes the pairs.
extends: dpo
seed: 1
report_every: 5

data:
  pairs: { path: train-pairs.jsonl }
  valid: { path: test-pairs.jsonl }

training:
  train_from: HuggingFaceTB/SmolLM2-135M-Instruct
  model_path: runs/gsm8k-dpo
