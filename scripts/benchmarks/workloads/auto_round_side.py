"""The quantization workload in auto-round: auto_round_side.py ITERATIONS MODEL CALIBRATION TEST...

The arguments from TEST on are those of transformers_side.py.
"""

import json
import sys
import time

import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers_side import WINDOW, scores, token_ids

WINDOWS = 32


def main(iterations: str, folder: str, calibration: str, *scoring: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    data = list(token_ids(tokenizer, calibration, WINDOWS).split(1))
    started = time.perf_counter()
    model, _ = AutoRound(
        model,
        tokenizer,
        bits=4,
        group_size=64,
        sym=False,
        iters=int(iterations),
        dataset=data,
        nsamples=WINDOWS,
        seqlen=WINDOW,
        device_map="cpu",
    ).quantize()
    seconds = time.perf_counter() - started
    print("\n" + json.dumps({"seconds": seconds, **scores(model.float(), tokenizer, *scoring)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
