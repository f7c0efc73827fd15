"""Scores a model's greedy replies to the test questions: python score.py MODEL."""

import json
import re
import sys
from pathlib import Path

import trainkit

# Four times the limit of training, so that a wordy model is not cut short.
LONGEST = 128


def main(model: str) -> None:
    rows = [json.loads(line) for line in Path("test.jsonl").read_bytes().splitlines()]
    questions = [each["question"] for each in rows]
    replies = trainkit.predict(model, questions, temperature=0, max_length=LONGEST, batch_size=50)
    right = sum(
        re.findall(r"\d+", reply)[-1:] == [row["answer"]] for reply, row in zip(replies, rows, strict=True)
    )
    print(f"{right} of {len(rows)} replies end in the right number")


if __name__ == "__main__":
    main(*sys.argv[1:])
