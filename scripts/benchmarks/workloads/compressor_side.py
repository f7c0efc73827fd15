"""The quantization workload in llm-compressor: compressor_side.py METHOD MODEL CALIBRATION TEST...

The arguments from TEST on are those of transformers_side.py.
"""

import json
import sys
import time
from typing import Any

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers_side import WINDOW, scores, token_ids

WINDOWS = 32
WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 64}


def recipe(method: str) -> list[Any]:
    if method == "fp8":
        return [QuantizationModifier(targets="Linear", scheme="FP8_DYNAMIC", ignore=["lm_head"])]
    if method == "w8a8":
        rounding = GPTQModifier(targets="Linear", scheme="W8A8", ignore=["lm_head"])
        return [SmoothQuantModifier(smoothing_strength=0.8), rounding]
    groups = {"group_0": {"targets": ["Linear"], "weights": WEIGHTS}}
    if method == "gptq":
        return [GPTQModifier(config_groups=groups, ignore=["lm_head"])]
    return [AWQModifier(), QuantizationModifier(config_groups=groups, ignore=["lm_head"])]


def main(method: str, folder: str, calibration: str, *scoring: str) -> None:
    # Its AWQ pins memory, which fails where there is no accelerator.
    torch.Tensor.pin_memory = lambda self, *_: self
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    rows = token_ids(tokenizer, calibration, WINDOWS)
    data = Dataset.from_dict({"input_ids": rows.tolist(), "attention_mask": torch.ones_like(rows).tolist()})
    started = time.perf_counter()
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=data,
        recipe=recipe(method),
        max_seq_length=WINDOW,
        num_calibration_samples=WINDOWS,
    )
    seconds = time.perf_counter() - started
    print("\n" + json.dumps({"seconds": seconds, **scores(model, tokenizer, *scoring)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
