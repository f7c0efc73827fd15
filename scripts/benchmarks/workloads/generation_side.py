"""Times greedy replies, without loading: generation_side.py TOOL MODEL ROWS NEW_TOKENS BATCH_SIZE...

For each batch size, it prints the seconds and the texts of one batch.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

Start = Callable[[list[str]], Iterable[str]]
"""Loads whatever is still missing, and returns the replies, which are computed as they are read."""


def with_trainkit(model: str, tokens: int) -> Start:
    import trainkit

    def start(questions: list[str]) -> Iterable[str]:
        lengths = {"min_length": tokens, "max_length": tokens}
        replies = trainkit.predict(model, questions, temperature=0, batch_size=len(questions), **lengths)
        return (each.replace("｟newline｠", "\n") for each in replies)

    return start


def with_transformers(name: str, tokens: int) -> Start:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    def start(questions: list[str]) -> Iterable[str]:
        turns = [[{"role": "user", "content": each}] for each in questions]
        inputs = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
        yield from tokenizer.batch_decode(ids[:, -tokens:], skip_special_tokens=True)

    return start


def main(tool: str, model: str, rows: str, tokens: str, *sizes: str) -> None:
    start = {"trainkit": with_trainkit, "transformers": with_transformers}[tool](model, int(tokens))
    questions = [json.loads(line)["question"] for line in Path(rows).read_bytes().splitlines()]
    found = {}
    for size in sizes:
        replies, began = start(questions[: int(size)]), time.perf_counter()
        texts = [each.strip() for each in replies]
        found[size] = {"seconds": time.perf_counter() - began, "texts": texts}
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
