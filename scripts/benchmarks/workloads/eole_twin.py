"""A model folder that eole has written, filled with the weights of a trainkit run."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from benchmarks.bench import REPOSITORY, Bench
from benchmarks.errors import BenchmarkError
from benchmarks.peers import EOLE

if TYPE_CHECKING:
    from trainkit.formats.opening import StoredModel

RECIPE = REPOSITORY / "recipes/multi30k/benchmark.yaml"
TWIN_FOLDER, WEIGHTS_FILE = "twin", "model.00.safetensors"


def write_eole_twin(run: Path, bench: Bench, sources: str, targets: str) -> Path:
    """eole trains one step on those two files, which leaves a folder to put the run's weights in."""
    from trainkit.errors import UserError
    from trainkit.formats.opening import open_model

    try:
        model = open_model(run)
    except UserError as error:
        raise BenchmarkError(str(error)) from error
    bench.measure(EOLE.program(bench.peers, "eole"), "train", "-c", _recipe(model, bench, sources, targets))
    twin = open_model(bench.scratch / TWIN_FOLDER)
    if twin.description.architecture != model.description.architecture:
        raise BenchmarkError(f"{run} does not have the model of {RECIPE}")
    if _tokens(twin) != _tokens(model):
        raise BenchmarkError(f"eole's vocabulary is not that of {run}, so their tables' rows would not match")
    _copy_weights(model, twin)
    return twin.folder


def _tokens(model: "StoredModel") -> list[str]:
    return list(model.description.codec.output_vocabulary.tokens)


def _recipe(model: "StoredModel", bench: Bench, sources: str, targets: str) -> Path:
    recipe = yaml.safe_load(RECIPE.read_bytes())
    pieces = model.folder / "sentencepiece.src.model"
    if not pieces.is_file():
        raise BenchmarkError(f"{model.name} has no SentencePiece model")
    shutil.copy(pieces, bench.scratch / recipe["transforms_configs"]["sentencepiece"]["src_subword_model"])
    # eole orders its vocabulary by count, so falling counts give it the run's ids.
    tokens = _tokens(model)
    counts = "".join(f"{token}\t{len(tokens) - index}\n" for index, token in enumerate(tokens))
    (bench.scratch / recipe["src_vocab"]).write_text(counts, encoding="utf-8")
    recipe["src_vocab_size"] = len(tokens)
    positions = model.description.architecture.position_encoding_type
    recipe["model"]["embeddings"]["position_encoding_type"] = positions
    if positions == "Rotary":
        # eole fails while it fills in this section by itself.
        recipe["model"]["rope_config"] = {"rotary_interleave": True}
    recipe["data"] = {name: {"path_src": sources, "path_tgt": targets} for name in recipe["data"]}
    recipe["training"] |= {"model_path": TWIN_FOLDER, "train_steps": 1, "bucket_size": 100}
    return bench.write_recipe("twin.yaml", recipe)


def _copy_weights(model: "StoredModel", twin: "StoredModel") -> None:
    from safetensors.torch import load, save_file

    from trainkit.formats.eole.weights import stored_names

    path, weights = (twin.folder / WEIGHTS_FILE).resolve(), model.weights()
    tensors = load(path.read_bytes())
    for ours, theirs in stored_names(twin.description).items():
        # Of a tied weight's names, eole stores only some.
        tensors |= {name: weights.read(ours).float() for name in theirs if name in tensors}
    save_file(tensors, path)
