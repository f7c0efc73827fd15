"""Writes the questions and their answers. No two have the same numbers, in any order."""

import json
from pathlib import Path
from random import Random

SIZES = {"test": 200, "valid": 32, "train": 2000}


def main() -> None:
    random, rows = Random(0), dict[frozenset[int], dict[str, str]]()
    while len(rows) < sum(SIZES.values()):
        first, second, third = numbers = random.sample(range(10, 100), 3)
        question = f"Which is the largest of {first}, {second} and {third}? Answer in one short sentence."
        rows[frozenset(numbers)] = {"question": question, "answer": str(max(numbers))}
    remaining = iter(rows.values())
    for part, size in SIZES.items():
        Path(f"{part}.jsonl").write_text("".join(f"{json.dumps(next(remaining))}\n" for _ in range(size)))
    print("The questions are in train.jsonl, valid.jsonl and test.jsonl")


if __name__ == "__main__":
    main()
