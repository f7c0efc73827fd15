"""The README.md of an uploaded model, or of a translation model that is exported to transformers.

It takes only hub names, numbers and plain words from a run, by a list of keys, so that no path or secret in
a recipe can reach it.
"""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import version
from typing import Any

import yaml

from trainkit.config.sections.data import is_validation
from trainkit.exporting.ctranslate2_settings import EXAMPLE_FILE, needed_flags, packages_for
from trainkit.exporting.provenance import Provenance, Revision, Stage, on_hub
from trainkit.exporting.translation.plan import is_scratch_translator, plan_export
from trainkit.exporting.translation.usage import usage
from trainkit.formats.description import ModelDescription
from trainkit.formats.opening import StoredModel
from trainkit.hub.datasets import PREFIX, Address

CARD_FILE = "README.md"

_SETTINGS = (
    *("optim", "learning_rate", "decay_method", "weight_decay", "epochs"),
    *("batch_size", "batch_type", "micro_batches_per_step", "compute_dtype"),
)
_LORA_SETTINGS = ("lora_layers", "lora_rank", "lora_alpha", "lora_dropout", "use_dora")
_LIBRARIES = {"hf": "transformers", "peft": "peft", "ctranslate2": "ctranslate2"}
_WORD = re.compile(r"\w[\w.+@-]*")
_METRIC = re.compile(rf"{_WORD.pattern}(/{_WORD.pattern}){{0,2}}")


def model_card(model: StoredModel, origin: Provenance, repository: str, format: str, file: str = "") -> str:
    """`repository` may also be a local folder's name. `file` is a GGUF export's name in it."""
    description = model.description
    header = yaml.safe_dump(_metadata(description, origin, format), sort_keys=False)
    parts = [f"---\n{header}---", f"# {repository.rpartition('/')[2]}", _summary(origin, format)]
    if format == "hf" and is_scratch_translator(description):
        parts += ["## Use", usage(plan_export(model), repository)]
    else:
        parts += ["## Use", _usage(description, origin, repository, format, file)]
    if format == "ctranslate2":
        parts += _example(model, repository)
    for number, stage in enumerate(origin.stages, 1):
        parts.append("## Training" if len(origin.stages) == 1 else f"## Training, stage {number}")
        parts.append(_table(("Setting", "Value"), _settings(stage)))
    if origin.stages and (figures := list(_figures(origin.stages[-1]))):
        note = f"Measured on the run's validation data at step {origin.stages[-1].step}, before the export."
        parts += ["## Validation", note, _table(("Corpus", "Metric", "Value"), figures)]
    return "\n\n".join(parts) + "\n"


def _is_adapter(format: str) -> bool:
    return format in ("peft", "gguf-lora")


def _base(origin: Provenance, format: str) -> Revision | None:
    """An adapter fits only its own base, and not the model from which that was trained."""
    return on_hub(origin.adapter_base) if _is_adapter(format) else origin.base


def _metadata(description: ModelDescription, origin: Provenance, format: str) -> dict[str, Any]:
    base, task = _base(origin, format), "translation" if description.codec.translates else "text-generation"
    training = (
        paths for stage in origin.stages for name, paths in stage.corpora.items() if not is_validation(name)
    )
    metadata = {
        "library_name": _LIBRARIES.get(format),
        "pipeline_tag": "text-classification" if description.architecture.add_score else task,
        "base_model": base and base.repository,
        "base_model_relation": base and _is_adapter(format) and "adapter",
        "datasets": list(dict.fromkeys(each for paths in training for each in _data_sets(paths))),
        "tags": ["trainkit", *["gguf"] * format.startswith("gguf"), *["lora"] * _is_adapter(format)],
    }
    return {key: value for key, value in metadata.items() if value}


def _summary(origin: Provenance, format: str) -> str:
    base = _base(origin, format)
    source = f"`{base.repository}` (revision `{base.commit}`)" if base else "a model that is not named here"
    if _is_adapter(format):
        what = f"A LoRA adapter for {source}."
    elif not origin.start:
        what = "Trained from scratch."
    elif origin.stages or origin.adapter_base:
        what = f"Fine-tuned from {source}."
    else:
        what = f"Converted from {source}." if base else ""
    return f"{what} Exported with trainkit {version('trainkit')}.".lstrip()


def _usage(description: ModelDescription, origin: Provenance, repository: str, format: str, file: str) -> str:
    base, translates = _base(origin, format), description.codec.translates
    if format.startswith("gguf"):
        models = f"BASE.gguf --lora {file}" if format == "gguf-lora" else file
        note = "\n\n`BASE.gguf` is the base model, in GGUF." * (format == "gguf-lora")
        return f"```sh\nhf download {repository} {file} --local-dir .\nllama-server -m {models}\n```{note}"
    if format == "ctranslate2":
        kind = "Translator" if translates else "Generator"
        lines = ["import ctranslate2", "from huggingface_hub import snapshot_download", ""]
        lines.append(f'model = ctranslate2.{kind}(snapshot_download("{repository}"))')
    else:
        kind = "AutoModelForSeq2SeqLM" if translates else "AutoModelForCausalLM"
        kind = "AutoModelForSequenceClassification" if description.architecture.add_score else kind
        lines = [f"from transformers import {kind}, AutoTokenizer", ""]
        lines.append(f'tokenizer = AutoTokenizer.from_pretrained("{repository}")')
        if format == "hf":
            lines.append(f'model = {kind}.from_pretrained("{repository}")')
        else:
            assert description.adapter
            name = f'"{base.repository}", revision="{base.commit}"' if base else '"BASE"'
            lines = ["from peft import PeftModel", *lines, f"base = {kind}.from_pretrained({name})"]
            if description.adapter.adaptation.rows or description.adapter.adaptation.trained:
                lines.append(f"base.resize_token_embeddings({description.codec.sizes[0]})")
            lines.append(f'model = PeftModel.from_pretrained(base, "{repository}")')
    return "\n".join(["```python", *lines, "```"])


def _example(model: StoredModel, repository: str) -> list[str]:
    packages = " ".join(packages_for(model.description.codec))
    commands = [f"pip install huggingface_hub {packages}", f"hf download {repository} --local-dir model"]
    commands.append(shlex.join(["python", f"model/{EXAMPLE_FILE}", *needed_flags(model), "A dog runs."]))
    note = f"That takes tokens. `{EXAMPLE_FILE}` takes text, and applies the model's tokenizer and tags:"
    return [note, "\n".join(["```sh", *commands, "```"])]


def _data_sets(paths: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(Address.parse(each).repository for each in paths if each.startswith(PREFIX)))


def _data(paths: list[str]) -> str:
    local = ["local files"] * any(not each.startswith(PREFIX) for each in paths)
    return ", ".join([*(f"`{each}`" for each in _data_sets(paths)), *local])


def _settings(stage: Stage) -> Iterator[tuple[str, str]]:
    for label, wanted in (("Training data", False), ("Validation data", True)):
        chosen = (paths for name, paths in stage.corpora.items() if is_validation(name) == wanted)
        if text := _data([each for paths in chosen for each in paths]):
            yield label, text
    objective, training = stage.recipe.get("objective") or {}, stage.recipe["training"]
    kind = _plain(objective.get("type", "sft"))
    yield "Objective", kind or "custom"
    yield "Steps", str(stage.step)
    # The keys of a user's own objective could hold anything.
    values = {key: objective.get(key) for key in ("beta", "loss_type", "num_generations") if kind}
    keys = [*_SETTINGS, *_LORA_SETTINGS * bool(training.get("lora_layers"))]
    keys += ["quant_type"] * bool(training.get("quant_layers"))
    values |= {key: training.get(key) for key in keys} | {"seed": stage.recipe.get("seed")}
    yield from ((f"`{key}`", shown) for key, value in values.items() if (shown := _plain(value)))


def _plain(value: Any) -> str | None:
    """A number, a word or a list of those as text. Anything else is left out."""
    if isinstance(value, list):
        items = [text for each in value if (text := _plain(each))]
        return ", ".join(items) if len(items) == len(value) else None
    if isinstance(value, bool):
        return "true" if value else None
    if isinstance(value, int | float):
        return f"{value:.5g}" if isinstance(value, float) else str(value)
    return value if isinstance(value, str) and _WORD.fullmatch(value) else None


def _figures(stage: Stage) -> Iterator[tuple[str, str, str]]:
    for row in stage.validation():
        corpus = _plain(row.get("corpus")) or "valid"
        for key, value in _numbers(row).items():
            name = key.rpartition(":")[2]  # A reward may go by FILE.py:NAME.
            if key != "step" and _METRIC.fullmatch(name):
                yield corpus, "token accuracy (%)" if key == "accuracy" else name, _plain(value) or ""


def _numbers(row: Mapping[str, Any]) -> dict[str, float]:
    return {key: value for key, value in row.items() if type(value) in (int, float)}


def _table(heading: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ("---",) * len(heading), *rows))
