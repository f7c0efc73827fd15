"""Writes a tiny sample of each stored format into a new folder, with the results that it must go on giving.

    python scripts/stored_samples.py tests/stored/NAME

Run it with the release whose files are to be kept. Samples are added when a format changes, never replaced.
"""

import json
import shutil
import socket
import sys
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import yaml

import trainkit
from trainkit.runs.manifest import MANIFEST_FILE, Manifest, describe_files

HOME = "/samples"
"""Stands for the folder in which the samples were made."""
FURTHER_STEPS = 3

_WORDS = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier", "five": "fünf"}
_DATA = {
    "seed": 5,
    "report_every": 1000,
    "data": {
        "main": {"path_src": "train.src", "path_tgt": "train.tgt"},
        "valid": {"path_src": "valid.src", "path_tgt": "valid.tgt"},
    },
    "inference": {"max_length": 6, "beam_size": 2, "min_length": 1},
}
MODEL = {
    "layers": 1,
    "hidden_size": 8,
    "heads": 2,
    "transformer_ff": 8,
    "mlp_activation_fn": "gelu",
    "layer_norm": "rms",
}
_LANGUAGE_MODEL = {
    "data": {"main": {"path_src": "train.src"}, "valid": {"path_src": "valid.src"}},
    "model": MODEL | {"architecture": "transformer_lm", "position_encoding_type": "Rotary"},
}
# No dropout, whose masks a release may change. A large epsilon keeps Adam from blowing rounding errors up.
TRAINING = {
    "device": "cpu",
    "num_workers": 0,
    "batch_size": 16,
    "micro_batches_per_step": 2,
    "normalization": "tokens",
    "optim": "adamw",
    "adam_eps": 0.001,
    "learning_rate": 0.02,
    "dropout": 0,
    "attention_dropout": 0,
    "log_attention_entropy": False,
}
_FROM_SCRATCH = TRAINING | {"param_init_method": "xavier_uniform"}
_LORA = {
    "train_from": "run",
    "reset_optim": "all",
    "lora_layers": ["linear_values", "down_proj"],
    "lora_rank": 2,
}
_RECIPES: dict[str, dict[str, Any]] = {
    "run": {"model": MODEL, "training": _FROM_SCRATCH | {"train_steps": 150}},
    "sharded": _LANGUAGE_MODEL | {"training": _FROM_SCRATCH | {"train_steps": 40}},
    "adapter": {"training": TRAINING | _LORA | {"train_steps": 10}},
}
_LAYOUTS = {"sharded": ["training={world_size: 2, zero_stage: 3}"]}
LEFT_OUT = shutil.ignore_patterns(".*", "logs", "latest", "best")


def write_corpus(stem: str, count: int) -> None:
    random = Random(count)
    sentences = [random.choices(list(_WORDS), k=random.randint(2, 3)) for _ in range(count)]
    Path(f"{stem}.src").write_text("".join(" ".join(each) + "\n" for each in sentences), "utf-8")
    targets = (" ".join(_WORDS[word] for word in each) + "\n" for each in sentences)
    Path(f"{stem}.tgt").write_text("".join(targets), "utf-8")


def make_samples() -> None:
    write_corpus("train", 50)
    write_corpus("valid", 6)
    for name, own in _RECIPES.items():
        recipe = _DATA | own | {"training": own["training"] | {"model_path": name}}
        Path(f"{name}.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
        trainkit.train(f"{name}.yaml", _LAYOUTS.get(name, []))
    trainkit.quantize("sharded", "quantized", method="rtn", bits=4, group_size=8, device="cpu")


def results_of(model: str) -> dict[str, Any]:
    """The language models go on from each line's first word."""
    translates, lines = model in ("run", "adapter"), Path("valid.src").read_text("utf-8").splitlines()
    inputs, targets = (lines, "valid.tgt") if translates else ([line.split()[0] for line in lines], None)
    return {
        "inputs": inputs,
        "predictions": list(trainkit.predict(model, inputs, device="cpu")),
        "targets": targets,
        "nll": trainkit.evaluate(model, "valid.src", targets, device="cpu")["nll"],
    }


def results_further_on(name: str) -> dict[str, Any]:
    steps = _RECIPES[name]["training"]["train_steps"] + FURTHER_STEPS
    trainkit.train(f"{name}.yaml", [f"training.train_steps={steps}"])
    return {"step": steps, **results_of(name)}


def disown(folder: Path, home: Path) -> None:
    """Takes this machine's folder and name out of the files, and has the manifests vouch for them again."""

    def cleaned(text: str) -> str:
        return text.replace(str(home), HOME).replace(f'"host": "{socket.gethostname()}"', '"host": "node"')

    manifests = {path.parent: Manifest.read(path.parent) for path in folder.rglob(MANIFEST_FILE)}
    for path in (each for each in folder.rglob("*") if each.suffix in (".json", ".jsonl", ".yaml")):
        path.write_text(cleaned(path.read_text("utf-8")), "utf-8")
    for step, manifest in manifests.items():
        fields = json.loads(cleaned(json.dumps(vars(manifest))))
        files = describe_files(step, [step / name for name in manifest.files])
        replace(Manifest(**fields), files=files).write(step)


def main(output: Path) -> None:
    if output.exists():
        sys.exit(f"{output} exists; samples are never replaced, so name a new folder")
    with TemporaryDirectory() as home, chdir(home):
        make_samples()
        shutil.copytree(home, output, ignore=LEFT_OUT)
        disown(output, Path.cwd())
        expected = {name: results_of(name) for name in (*_RECIPES, "quantized")}
        # The adapter goes first, while its base is still the run's latest step.
        for name in reversed(_RECIPES):
            expected[name]["further_on"] = results_further_on(name)
    (output / "expected.json").write_text(json.dumps(expected, indent=1, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
