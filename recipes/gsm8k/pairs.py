"""Pairs GSM8K's answers with a model's own wrong ones: python pairs.py [MODEL]. Run fetch.py first."""

import gzip
import json
import os
import re
import sys
from itertools import islice
from pathlib import Path

import trainkit

QUESTIONS = {"train": 256, "test": 128}
LONGEST = 200


def last_number(text: str) -> list[float]:
    return [float(each) for each in re.findall(r"\d+(?:\.\d+)?", text.replace(",", ""))[-1:]]


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    for part, count in QUESTIONS.items():
        path = min(Path(os.environ.get("TRAINKIT_DATA") or "data", "gsm8k").glob(f"{part}*.jsonl*"))
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            rows = [json.loads(line) for line in islice(file, count)]
        questions = [each["question"] for each in rows]
        replies = trainkit.predict(
            model, questions, temperature=0.7, seed=1, max_length=LONGEST, batch_size=64
        )
        pairs = [
            {
                "prompt": row["question"],
                "chosen": row["answer"],
                "rejected": reply.replace("｟newline｠", "\n"),
            }
            for row, reply in zip(rows, replies, strict=True)
            if reply.strip() and last_number(reply) != last_number(row["answer"])
        ]
        Path(f"{part}-pairs.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in pairs))
        print(f"{part}-pairs.jsonl has {len(pairs)} pairs, from {len(rows)} questions")


if __name__ == "__main__":
    main(*sys.argv[1:])
