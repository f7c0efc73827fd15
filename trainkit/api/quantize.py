"""`quantize`: checks the options, reads the calibration data, and compares the result with the original."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from os import fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainkit.api.evaluate import (
    as_scored,
    check_windows,
    default_window,
    first_file,
    make_eval_set,
    named_corpus,
)
from trainkit.api.models import (
    Name,
    check_disk_space,
    check_output,
    decoding_config,
    dtype_name,
    load_model,
    parse_device,
    table_fields,
    warn_of_lost_transforms,
)
from trainkit.config.recipe import Recipe
from trainkit.config.sections.inference import InferenceConfig
from trainkit.data.codec.hf import HFCodec
from trainkit.data.corpus.corpora import Corpus, open_corpus
from trainkit.data.corpus.index import cache_folder
from trainkit.data.eval_set import EvalSet
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.opening import StoredModel, open_model
from trainkit.options import COLLECTING
from trainkit.quantization.settings import QuantizeSettings
from trainkit.readers.examples import table_kind
from trainkit.records import Batch
from trainkit.runs.manifest import Manifest
from trainkit.specs.backend import require_native
from trainkit.storage import replacing_folder

if TYPE_CHECKING:
    from trainkit.quantization.quantizer import Quantizer

logger = logging.getLogger(__name__)

_DEFAULT_WINDOWS = 32
_IN_VLLM = {
    "awq_gemv": "does not load this layout",
    **dict.fromkeys(("nf4", "fp4", "int8"), "needs a plugin for bitsandbytes' layouts"),
}
_BATCHES: dict[str, Any] = {"batch_size": 2048, "batch_type": "tokens"}


def quantize(
    model: Name,
    output: Name,
    *,
    method: str,
    bits: int | None = None,
    group_size: int | None = None,
    symmetric: bool = False,
    double_quantize: bool = False,
    target_bits: float | None = None,
    lm_head: bool = False,
    rotate: bool = False,
    effort: int | None = None,
    calibration: Name | None = None,
    calibration_tgt: Name | None = None,
    eval: Name | None = None,
    eval_tgt: Name | None = None,
    fields: Mapping[str, str] | None = None,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
    window: int | None = None,
    windows: int | None = None,
    dtype: str | None = None,
    base: Name | None = None,
    backend: str = "auto",
    device: str = "auto",
    force: bool = False,
) -> dict[str, Any]:
    """Write `model` with its blocks' linear layers quantized, after merging any adapter.

    `method` is nf4, fp4, int8, rtn, fp8, w8a8, gptq, awq, tuned, awq_gemm or awq_gemv. The last six, and
    `target_bits`, read `windows` x `window` tokens of `calibration`, or else of the run's training data, or
    else of text that the model writes. fp8 is calibrated only if it gets a file. tuned makes `effort` passes
    over them, and resumes a call that was stopped. `eval` compares both models on as many tokens. Each `_tgt`
    is the target side of its file, and each `_lang` is for a multilingual model. `lm_head` rounds the output
    layer too, to 8 bits. `rotate` first turns the residual stream. `dtype` is that of the other weights.

    Returns `output`, `layout`, `method`, `bytes_before`, `bytes_after`, `bits_before` and `bits_after` (per
    weight), and the `layer_bits` of the quantized layers alone. If asked for, `eval` has `tokens`,
    `perplexity_before`, `perplexity_after`, `divergence`, `agreement`, and for translation `bleu_before` and
    `bleu_after`.
    """
    settings = QuantizeSettings.of(
        method,
        bits,
        group_size,
        symmetric,
        double_quantize,
        target_bits,
        lm_head,
        bool(calibration),
        rotate,
        effort,
    )
    stored = open_model(model, base, backend).generative("be quantized")
    folder, dtype = Path(output), dtype_name(dtype)
    if folder.suffix == ".gguf":
        raise UserError(
            "quantize writes a folder; for llama.cpp, pass that to `trainkit export --format gguf`"
        )
    if what := settings.needs_blocks:
        hint = "there, choose plain --method rtn, fp8, nf4, fp4 or int8"
        require_native(stored.description.architecture, what, hint)
    if stored.is_quantized:
        raise UserError(f"{model} is quantized already; quantize the model that it was made from")
    files = [Path(each).resolve() for each in (calibration, calibration_tgt, eval, eval_tgt) if each]
    check_output(folder, inputs := [*stored.folders, *files], force)
    check_windows(stored.description, window, windows)
    if (calibration_tgt and not calibration) or (eval_tgt and not eval):
        raise UserError("--calibration-tgt and --eval-tgt each need the file of their sources beside them")
    calibrates = settings.calibrates or target_bits is not None
    translates = stored.description.codec.translates
    languages = {key: each for key, each in (("src_lang", src_lang), ("tgt_lang", tgt_lang)) if each}
    if not calibrates:
        _warn_if_given(f"{method} needs no calibration", calibration=calibration)
    if not calibrates and (translates or not eval):
        reason = "--eval reads all of a translation model's pairs" if eval else "no data is read"
        _warn_if_given(reason, window=window, windows=windows)
    read = [(calibration if calibrates else None, calibration_tgt), (eval, eval_tgt)]
    if not any(src for src, _ in read):
        _warn_if_given("no --calibration or --eval file is read", **languages)
    if not (unpaired := [fspath(src) for src, tgt in read if src and not tgt]):
        _warn_if_given("no --calibration or --eval table is read", fields=fields)
    reader = _DataReader(
        stored,
        _fields_by_file(unpaired, fields),
        languages,
        window or default_window(stored.description),
        windows or _DEFAULT_WINDOWS,
    )
    scoring = reader.read_file(eval, eval_tgt, "--eval", unlimited=translates) if eval else None
    batches = reader.calibration(calibration, calibration_tgt, device) if calibrates else []
    import torch

    from trainkit.quantization.quantizer import Quantizer
    from trainkit.quantization.tuner import discard_progress

    quantizer = Quantizer(
        stored, settings, getattr(torch, dtype) if dtype else None, parse_device(device, "`quantize`")
    )
    quantizer.meet_target(batches)
    check_disk_space(folder, quantizer.expected_bytes * (2 if settings.algorithm == "tuned" else 1))
    if settings.algorithm == "tuned":
        quantizer.tune(batches, folder)
        check_output(folder, inputs, force)  # Hours may have passed.
    with replacing_folder(folder) as draft:
        quantizer.write(draft, batches)
    discard_progress(folder)
    if quantizer.is_hf:
        warn_of_lost_transforms(stored.description.codec)
        if method in _IN_VLLM:
            logger.info("vLLM %s; it documents those of compressed-tensors, such as rtn's", _IN_VLLM[method])
        elif quantizer.fewest_bits < 4:
            logger.info("vLLM's fast kernels take 4 or 8 bits, and this model has layers with fewer")
        if translates and settings.layout == "compressed-tensors":
            logger.info(
                "To generate in transformers, load it with `CompressedTensorsConfig(dequantize=True)`"
            )
    report = _sizes(quantizer, folder) | {"method": method}
    return report | ({"eval": _compare(stored, open_model(folder), *scoring, device)} if scoring else {})


def _warn_if_given(reason: str, **options: object) -> None:
    for name in (name for name, value in options.items() if value):
        logger.warning("--%s has no effect, as %s", name.replace("_", "-"), reason)


def _fields_by_file(names: list[str], fields: Mapping[str, str] | None) -> dict[str, Mapping[str, str]]:
    """One file may be a table and the other text. If neither is a table, reading them rejects `fields`."""
    if not fields:
        return {}
    return dict.fromkeys([each for each in names if table_kind(first_file(each))] or names, fields)


@dataclass(frozen=True)
class _DataReader:
    """Reads the calibration and evaluation data."""

    model: StoredModel
    fields: Mapping[str, Mapping[str, str]]
    languages: dict[str, str]
    window: int
    windows: int

    @cached_property
    def _config(self) -> InferenceConfig:
        return decoding_config(self.model.description, self.languages | _BATCHES)

    def read_file(
        self, src: Name, tgt: Name | None, flag: str, *, unlimited: bool = False
    ) -> tuple[ModelDescription, EvalSet]:
        """Plain text is read as running text, unless the model was trained only on lines."""
        description, src = self.model.description, fspath(src)
        codec, config, fields = description.codec, self._config, None if tgt else self.fields.get(src)
        is_text = not tgt and table_fields(first_file(src), description, fields) is None
        if is_text and codec.translates:
            raise UserError(
                f"a translation model reads pairs; add {flag}-tgt, or give {flag} a table of them"
            )
        is_running_text = is_text and (isinstance(codec, HFCodec) or description.knows_running_text)
        window = self.window if is_running_text else None
        try:
            corpus = named_corpus(description, config, src, fspath(tgt) if tgt else None, window, fields)
            description, data = self._eval_set(corpus, None if unlimited else self.window * self.windows)
            # In running text, line breaks alone would pass for data.
            if window and not any(text.strip() for each in data.records() for text in each.texts.values()):
                raise UserError(f"{src} holds only empty lines")
            return description, data
        except UserError as error:
            raise UserError(f"{flag}: {error}") from error

    def _eval_set(self, corpus: Corpus, max_tokens: int | None) -> tuple[ModelDescription, EvalSet]:
        description = as_scored(self.model.description, self._config, corpus, max_tokens and self.window)
        return description, make_eval_set(description, self._config, corpus, max_tokens)

    def calibration(self, src: Name | None, tgt: Name | None, device: str) -> list[Batch]:
        if not (src or self.model.step_folder or self.model.description.codec.translates):
            return self._own_batches(device)
        sets = [self.read_file(src, tgt, "--calibration")[1]] if src else self._training_sets()
        batches, wanted = [batch for each in sets for batch in each.batches()], self.window * self.windows
        if (tokens := sum(len(each.inputs) for each in batches)) < wanted - len(sets):
            logger.warning("The calibration data has %d tokens, fewer than the %d asked for", tokens, wanted)
        return batches

    def _own_batches(self, device: str) -> list[Batch]:
        from trainkit.quantization.own_text import own_batches

        logger.info("Calibrating on text that the model writes; --calibration FILE reads yours instead")
        model = load_model(self.model, device, "auto")
        return own_batches(model, self.model.description, self.window, self.windows)

    def _training_sets(self) -> list[EvalSet]:
        """The start of each training corpus, in proportion to its weight."""
        if not self.model.step_folder:
            raise UserError(
                f"{self.model.name} is not a run folder, so it has no training data; pass --calibration FILE"
            )
        # The stored objective may name Python, which only a recipe that the user gives may run.
        stored = self.model.recipe or {}
        training = {key: each for key, each in stored["training"].items() if key != "early_stopping_criteria"}
        recipe = Recipe.model_validate(stored | {"objective": {}, "training": training}, context=COLLECTING)
        fingerprint = Manifest.read(self.model.step_folder).fingerprints.get("objective", {})
        reading = fingerprint.get("reading", "supervised")
        configs = {
            name: each.model_copy(update={"valid_fraction": 0.0})
            for name, each in recipe.training_corpora.items()
        }
        share = self.window * self.windows / sum(each.weight for each in configs.values())
        logger.info("Calibrating on the run's training data: %s", ", ".join(configs))
        try:
            corpora = (
                open_corpus(
                    name, each, recipe.acting_transforms(each), cache_folder(recipe.cache_dir), 0, reading
                )
                for name, each in configs.items()
            )
            return [self._eval_set(each, max(int(share * each.config.weight), 1))[1] for each in corpora]
        except UserError as error:
            raise UserError(
                f"cannot read the run's training data: {error}\nPass --calibration FILE"
            ) from error


def _sizes(quantizer: "Quantizer", folder: Path) -> dict[str, Any]:
    after = sum(each.stat().st_size for each in folder.glob("*.safetensors"))
    return {
        "output": str(folder),
        "layout": "hf" if quantizer.is_hf else "trainkit",
        "bytes_before": quantizer.bytes_before,
        "bytes_after": after,
        "bits_before": 8 * quantizer.bytes_before / quantizer.parameters,
        "bits_after": 8 * after / quantizer.parameters,
        "layer_bits": 8 * quantizer.quantized_bytes / quantizer.quantized_parameters,
    }


def _compare(
    before: StoredModel, after: StoredModel, description: ModelDescription, data: EvalSet, device: str
) -> dict[str, float]:
    from trainkit.evaluation import compare, score

    logger.info("Comparing %s with the original", after.name)
    # In 16 bits, the matmuls' rounding would count as quantization error.
    models = {"before": load_model(before, device, "fp32"), "after": load_model(after, device, "fp32")}
    metrics = compare(models["before"], models["after"], data.batches())
    for name, model in models.items() if description.codec.translates else ():
        scores = score(model, description, data, {"bleu": "bleu"}, description.inference)
        metrics[f"bleu_{name}"] = scores.figures["bleu"]
    return metrics
