# QLoRA on a model of 7 billion parameters, for one epoch on a GPU with 16 GB.
extends: qlora
seed: 1

data:
  gsm8k:
    path: ${TRAINKIT_DATA:-data}/gsm8k/train.jsonl*
    fields: { prompt: question, response: answer }
    valid_fraction: 0.01

training:
  train_from: Qwen/Qwen2.5-7B-Instruct
  model_path: runs/gsm8k-7b
  context_length: 1024
  batch_type: tokens
  batch_size: 4096
  valid_batch_size: 4096
