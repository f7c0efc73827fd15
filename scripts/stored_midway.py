"""Writes tiny runs that were stopped midway into a new folder, with the rest of the course that each took.

    python scripts/stored_midway.py tests/stored/NAME/midway [RUN]...

They leave alone the defaults that a release may change: the tokenizer, the schedule's end and decoding.
Run it with the release whose files are to be kept.
"""

import json
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from stored_samples import LEFT_OUT, MODEL, TRAINING, disown, write_corpus

import trainkit

STOPPED_AT, LAST_STEP = 60, 80

_COMMON = {"seed": 5, "report_every": 5, "transforms": ["sentencepiece"], "src_vocab_size": 32}
_TRAINING = TRAINING | {
    "param_init_method": "xavier_uniform",
    "train_steps": LAST_STEP,
    "warmup_steps": 4,
    "valid_steps": 10,
    "save_checkpoint_steps": STOPPED_AT,
}
_RECIPES: dict[str, dict[str, Any]] = {
    "bleu": {
        "share_vocab": True,
        "data": {
            "main": {"path_src": "train.src", "path_tgt": "train.tgt"},
            "valid": {"path_src": "valid.src", "path_tgt": "valid.tgt"},
        },
        "model": MODEL,
        "training": _TRAINING | {"decay_method": "cosine", "early_stopping_criteria": "bleu"},
    },
    "text": {
        "data": {"main": {"path_txt": "train.tgt"}, "valid": {"path_txt": "valid.tgt"}},
        "model": MODEL | {"architecture": "transformer_lm", "position_encoding_type": "Rotary"},
        "training": _TRAINING | {"decay_method": "wsd", "context_length": 16, "batch_size": 2},
        "inference": {"max_length": 8},
    },
    # It stops within a bucket, its transforms have options, and its data ends before `train_steps`.
    "mixed": {
        "share_vocab": True,
        "transforms": ["normalize", "clean", "sentencepiece", "tokendrop", "filtertoolong"],
        "transforms_configs": {"clean": {"same_word": False}, "tokendrop": {"tokendrop_temperature": 3}},
        "data": {
            "main": {"path_src": "train.src", "path_tgt": "train.tgt", "weight": 2, "penn": False},
            "back": {"path_src": "train.tgt", "path_tgt": "train.src"},
            "valid": {"path_src": "valid.src", "path_tgt": "valid.tgt"},
        },
        "model": MODEL,
        "training": _TRAINING | {"decay_method": "linear", "epochs": 21, "early_stopping_criteria": "bleu"},
        "inference": {"beam_size": 2, "max_length": 20},
    },
}


def write_untidy_corpus(stem: str, count: int) -> None:
    """Lines long enough for BLEU, with what a tokenizer may normalize: runs of spaces, and a superscript."""
    write_corpus(stem, 2 * count)
    for path in (Path(f"{stem}.src"), Path(f"{stem}.tgt")):
        lines = path.read_text("utf-8").splitlines()
        pairs = zip(lines[::2], lines[1::2], strict=True)
        path.write_text("".join(f" {first}  m² {second}\n" for first, second in pairs), "utf-8")


def train(name: str) -> dict[str, Any]:
    """Takes the run to its end, and then back to where it is kept."""
    recipe = _COMMON | _RECIPES[name]
    recipe["training"] = recipe["training"] | {"model_path": name}
    Path(f"{name}.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    result = trainkit.train(f"{name}.yaml")
    rows = list(map(json.loads, Path(name, "metrics.jsonl").read_text("utf-8").splitlines()))
    inputs = Path("valid.tgt" if name == "text" else "valid.src").read_text("utf-8").splitlines()
    predictions = list(trainkit.predict(f"{name}/step_{result.step}", inputs, device="cpu", max_length=12))
    for folder in set(Path(name).glob("step_*")) - {Path(name, f"step_{STOPPED_AT}")}:
        shutil.rmtree(folder)
    kept = "".join(json.dumps(row) + "\n" for row in rows if row["step"] <= STOPPED_AT)
    Path(name, "metrics.jsonl").write_text(kept, "utf-8")
    figures = ("step", "learning_rate", "loss", "nll", "bleu")
    later = [{key: row[key] for key in figures if key in row} for row in rows if row["step"] > STOPPED_AT]
    return {"rows": later, "best_step": result.best_step, "inputs": inputs, "predictions": predictions}


def main(output: Path, names: list[str]) -> None:
    if output.exists():
        sys.exit(f"{output} exists; samples are never replaced, so name a new folder")
    with TemporaryDirectory() as home, chdir(home):
        write_untidy_corpus("train", 50)
        write_untidy_corpus("valid", 6)
        expected = {name: train(name) for name in names or _RECIPES}
        shutil.copytree(home, output, ignore=LEFT_OUT)
        disown(output, Path.cwd())
    (output / "expected.json").write_text(json.dumps(expected, indent=1, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
