"""One side of the back end's workload: backend_loop.py trainkit|plain RECIPE OUTPUT."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import yaml
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

BATCHES = Path("batches.json")
IGNORED = -100

Steps = Iterator[tuple[float, int, float]]
"""Each step's loss, supervised tokens and seconds."""


def in_trainkit(recipe: str) -> Steps:
    import trainkit

    def split(values: Any, lengths: Any) -> list[list[int]] | None:
        return None if values is None else [each.tolist() for each in np.split(values, lengths.cumsum()[:-1])]

    kept = []
    with trainkit.Trainer(recipe) as trainer:
        for (batch,) in trainer.batches():
            targets = (split(each, batch.target_lengths) for each in (batch.inputs, batch.labels))
            kept.append([split(batch.source, batch.source_lengths), *targets])
            started, result = time.perf_counter(), trainer.step(batch)
            # The last step also starts to save.
            seconds = result.tokens / result.tokens_per_second if trainer.is_finished else None
            yield result.loss, result.tokens, seconds or time.perf_counter() - started
    BATCHES.write_text(json.dumps(kept))


def padded(rows: list[list[int]], value: int = 0) -> torch.Tensor:
    return pad_sequence([torch.tensor(each) for each in rows], batch_first=True, padding_value=value)


def in_plain_loop(recipe: str) -> Steps:
    training, batches = (
        yaml.safe_load(Path(recipe).read_bytes())["training"],
        json.loads(BATCHES.read_bytes()),
    )
    auto = transformers.AutoModelForSeq2SeqLM if batches[0][0] else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(training["train_from"], dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), training["learning_rate"], weight_decay=0.0, fused=True)
    for sources, inputs, labels in batches:
        started, first, targets = time.perf_counter(), sources or inputs, padded(labels, IGNORED)
        keys = {"input_ids": padded(first), "attention_mask": padded([[1] * len(each) for each in first])}
        keys |= {"decoder_input_ids": padded(inputs)} if sources else {}
        loss = functional.cross_entropy(
            model(**keys, use_cache=False).logits.flatten(0, 1), targets.flatten()
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item(), int((targets != IGNORED).sum()), time.perf_counter() - started


def main(tool: str, recipe: str, output: str) -> None:
    _, *steps = (in_trainkit if tool == "trainkit" else in_plain_loop)(recipe)
    losses, tokens, seconds = zip(*steps, strict=True)
    Path(output).write_text(json.dumps({"loss": losses[-1], "tokens_per_second": sum(tokens) / sum(seconds)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
