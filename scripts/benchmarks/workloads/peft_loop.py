"""The LoRA workload as a plain loop, for PEFT's environment: peft_loop.py RECIPE OUTPUT."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import yaml
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

IGNORED = -100


def encoded(row: dict[str, str], tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids through the answer's end token, and labels for the answer alone."""
    turns = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
    prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template(turns)["input_ids"]
    ids = ids[: ids.index(tokenizer.eos_token_id, len(prompt)) + 1]
    return ids, [IGNORED] * len(prompt) + ids[len(prompt) :]


def batches(path: str, tokenizer: Any, size: int) -> list[dict[str, torch.Tensor]]:
    rows = [encoded(json.loads(line), tokenizer) for line in Path(path).read_bytes().splitlines()]
    return [padded(rows[start : start + size]) for start in range(0, len(rows), size)]


def padded(rows: list[tuple[list[int], list[int]]]) -> dict[str, torch.Tensor]:
    ids, labels = ([torch.tensor(each) for each in column] for column in zip(*rows, strict=True))
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(each) for each in ids], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
    }


def supervised(batch: dict[str, torch.Tensor]) -> int:
    return int((batch["labels"] != IGNORED).sum())


def targets(training: dict[str, Any]) -> dict[str, Any]:
    """transformers holds a layer's experts as two stacked parameters, and not as modules."""
    if not (layers := training.get("lora_layers")):
        return {"target_modules": "all-linear"}
    stacked = ["experts.gate_up_proj", "experts.down_proj"] if "experts" in layers else None
    return {"target_modules": [each for each in layers if each != "experts"], "target_parameters": stacked}


def main(recipe_file: str, output: str) -> None:
    recipe = yaml.safe_load(Path(recipe_file).read_bytes())
    training = recipe["training"]
    torch.manual_seed(recipe["seed"])
    tokenizer = AutoTokenizer.from_pretrained(training["train_from"])
    base = AutoModelForCausalLM.from_pretrained(training["train_from"], dtype=torch.float32)
    if training.get("use_ckpting"):
        base.activation_checkpointing_enable({"use_reentrant": False})
    config = LoraConfig(r=training["lora_rank"], lora_alpha=training["lora_alpha"], **targets(training))
    model = get_peft_model(base, config).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=training["learning_rate"], weight_decay=0.0)
    train, held_out = (
        batches(each["path"], tokenizer, training["batch_size"]) for each in recipe["data"].values()
    )
    steps = []
    for batch in train * training.get("epochs", 1):
        started = time.perf_counter()
        model(**batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.append((supervised(batch), supervised(batch) / (time.perf_counter() - started)))
    with torch.no_grad():
        total = sum(model.eval()(**each, use_cache=False).loss.item() * supervised(each) for each in held_out)
    tokens = sum(map(supervised, held_out))
    Path(output).write_text(json.dumps({"steps": steps, "nll": total / tokens, "tokens": tokens}))


if __name__ == "__main__":
    main(*sys.argv[1:])
