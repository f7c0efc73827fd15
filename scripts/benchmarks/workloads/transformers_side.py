"""Scores 16 windows in `transformers`: transformers_side.py MODEL TEXT [ORIGINAL OTHER_TEXT...].

It prints the perplexity on TEXT, and the KL divergence from ORIGINAL on every text.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW, WINDOWS = 512, 16


def token_ids(tokenizer: Any, path: str, windows: int) -> torch.Tensor:
    """[windows, tokens], from the start of the file."""
    text = Path(path).read_text(encoding="utf-8")[: 25 * WINDOW * windows]
    return torch.tensor(tokenizer.encode(text)[: WINDOW * windows]).view(windows, WINDOW)


@torch.no_grad()
def scores(model: Any, tokenizer: Any, test: str, original: str = "", *others: str) -> dict[str, Any]:
    reference = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32) if original else None
    losses, divergences = [], {}
    for path in (test, *others):
        labels = token_ids(tokenizer, path, WINDOWS)
        inputs = torch.cat([torch.tensor([tokenizer.eos_token_id]), labels.flatten()[:-1]]).view_as(labels)
        total = 0.0
        for window, wanted in zip(inputs[:, None], labels, strict=True):
            found = model(window).logits[0].float().log_softmax(1)
            losses += [functional.nll_loss(found, wanted)] if path == test else []
            if reference is not None:
                expected = reference(window).logits[0].log_softmax(1)
                total += float(functional.kl_div(found, expected, reduction="batchmean", log_target=True))
        divergences |= {Path(path).stem: total / WINDOWS} if original else {}
    return {"perplexity": float(torch.stack(losses).mean().exp()), "divergences": divergences}


def main(folder: str, *scoring: str) -> None:
    # The same integers, exactly. Without VNNI, torch's own product takes a quarter of an hour.
    torch._int_mm = lambda left, right: (left.double() @ right.double()).int()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map="cpu")
    for module in model.modules():
        # Most CPUs multiply in bf16, the stored model's type, many times more slowly.
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = torch.float32
    print(json.dumps(scores(model, AutoTokenizer.from_pretrained(folder), *scoring)))


if __name__ == "__main__":
    main(*sys.argv[1:])
