"""Tiny projects for the tests to run on."""

import json
import subprocess
import sys
from contextlib import contextmanager
from random import Random

import pytest
import yaml

import trainkit
from trainkit.data.codec.building import build_subword_models, build_vocabularies
from trainkit.data.codec.loading import load_codec
from trainkit.data.corpus.corpora import Corpora
from trainkit.data.stream import DataStream

WORDS = {
    "red": "rot",
    "green": "grün",
    "small": "klein",
    "large": "groß",
    "dog": "Hund",
    "cat": "Katze",
    "house": "Haus",
    "garden": "Garten",
    "runs": "rennt",
    "sleeps": "schläft",
    "under": "unter",
    "beside": "neben",
}

LANGUAGE_MODEL = ("model.architecture=transformer_lm", "data.main.path_tgt=", "data.valid.path_tgt=")
RUNNING_TEXT = (
    "model.architecture=transformer_lm",
    "data=",
    "data={main: {path_txt: train.src}, valid: {path_txt: valid.src}}",
    "training.context_length=16",
)
SUBWORDS = ("transforms=[sentencepiece]", "src_vocab_size=48", "tgt_vocab_size=48")
SAMPLED_SUBWORDS = (
    *SUBWORDS,
    "transforms_configs.sentencepiece="
    "{src_subword_nbest: -1, src_subword_alpha: 0.2, tgt_subword_nbest: 8, tgt_subword_alpha: 0.2}",
)


def sentence_pairs(count, seed):
    random = Random(seed)
    sources = [random.choices(list(WORDS), k=random.randint(1, 7)) for _ in range(count)]
    return [(" ".join(words), " ".join(WORDS[word] for word in words)) for words in sources]


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return path


def initialise(model, *rule):
    from trainkit.models.transformer import init_weights

    for name, values in init_weights(model, *rule):
        model.get_parameter(name).detach().copy_(values)


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.recipe_file = folder / "recipe.yaml"
        self.run = folder / "run"
        self.write_pairs("train", sentence_pairs(300, seed=1))
        self.write_pairs("valid", sentence_pairs(20, seed=2))
        recipe = {
            "seed": 7,
            "report_every": 2,
            "data": {
                "main": {"path_src": "train.src", "path_tgt": "train.tgt"},
                "valid": {"path_src": "valid.src", "path_tgt": "valid.tgt"},
            },
            "model": {"layers": 1, "hidden_size": 32, "heads": 2, "transformer_ff": 48},
            "training": {
                "model_path": str(self.run),
                "train_steps": 6,
                "num_workers": 0,
                "batch_type": "tokens",
                "batch_size": 64,
                "valid_batch_size": 64,
                "normalization": "tokens",
                "optim": "adam",
                "learning_rate": 0.003,
                "dropout": 0.1,
                "param_init_method": "xavier_uniform",
                "device": "cpu",
            },
        }
        self.recipe_file.write_text(yaml.safe_dump(recipe, sort_keys=False))

    def write_pairs(self, stem, pairs):
        write_lines(self.folder / f"{stem}.src", [source for source, _ in pairs])
        write_lines(self.folder / f"{stem}.tgt", [target for _, target in pairs])

    def lines(self, name):
        return (self.folder / name).read_text("utf-8").splitlines()

    def recipe(self, *overrides):
        return trainkit.load_recipe(self.recipe_file, overrides)

    def train(self, *overrides, run="run"):
        return trainkit.train(self.recipe_file, [*overrides, f"training.model_path={self.folder / run}"])

    def start(self, *overrides, run="run"):
        """`trainkit train` in a process group of its own."""
        arguments = ["train", "-c", self.recipe_file, *overrides, f"training.model_path={self.folder / run}"]
        command = [sys.executable, "-m", "trainkit", *arguments]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)

    @contextmanager
    def stream(self, *overrides):
        """Yields the recipe's data stream and its codec."""
        recipe = self.recipe(*overrides)
        corpora = Corpora.open(recipe).training
        build_subword_models(recipe, corpora)
        build_vocabularies(recipe, corpora)
        codec = load_codec(recipe)
        with DataStream(recipe, corpora, codec) as stream:
            yield stream, codec

    def rows(self, event=None, run="run"):
        """The rows of metrics.jsonl, less what depends on the clock, the layout or the restarts."""
        rows = [json.loads(line) for line in self.lines(f"{run}/metrics.jsonl")]
        for row in rows:
            row.pop("tokens_per_second", None)
        if event:
            return [row for row in rows if row["event"] == event]
        return [row for row in rows if row["event"] not in ("ranks", "resume", "profile")]

    def steps(self, run="run"):
        return sorted(int(path.name.removeprefix("step_")) for path in (self.folder / run).glob("step_*"))

    def tensors(self, step=None, run="run", part="state"):
        """Whole tensors. Shards are joined here by the offsets in their files, without trainkit's reader."""
        import torch
        from safetensors import safe_open

        shards = {}
        for path in (self.folder / run / f"step_{step or self.steps(run)[-1]}" / part).glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                places = json.loads((file.metadata() or {}).get("DCP_SHARDING_INFO", "{}"))
                for name in list(file.keys()):
                    offset = tuple(places.get(name, {}).get("saved_offsets", ()))
                    assert offset not in shards.setdefault(name, {}), f"{name} was written twice"
                    shards[name][offset] = file.get_tensor(name).clone()

        def joined(parts):
            if len(parts) == 1:
                return next(iter(parts.values()))
            columns = sorted({offset[1:] for offset in parts})
            strips = [torch.cat([parts[at] for at in sorted(parts) if at[1:] == each]) for each in columns]
            return torch.cat(strips, dim=-1)

        return {name: joined(own) for name, own in shards.items()}

    def assert_same_curve(self, one, other, tolerance=1e-5):
        """To rounding: the state, the saved model, and the metrics."""
        import torch

        assert self.steps(one)[-1] == self.steps(other)[-1]
        for part in ("state", "model"):
            ours, theirs = self.tensors(run=one, part=part), self.tensors(run=other, part=part)
            torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
        for ours, theirs in zip(self.rows(run=one), self.rows(run=other), strict=True):
            for key in ("samples", "layers", "max_loads", "shares"):
                assert ours.pop(key, None) == theirs.pop(key, None)
            assert ours.pop("perplexity", 1) == pytest.approx(theirs.pop("perplexity", 1), rel=2 * tolerance)
            assert ours == pytest.approx(theirs, abs=tolerance)

    def assert_same_run(self, one, other):
        """Bit for bit: the state, the saved model, and the metrics."""
        assert self.steps(one)[-1] == self.steps(other)[-1]
        for part in ("state", "model"):
            ours, theirs = self.tensors(run=one, part=part), self.tensors(run=other, part=part)
            assert ours and ours.keys() == theirs.keys()
            assert [name for name in ours if not ours[name].equal(theirs[name])] == []
        assert self.rows(run=one) == self.rows(run=other)
