"""Recognizes a flat recipe of OpenNMT-py 3, and writes the trainkit recipe that means the same."""

import shlex
import textwrap
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from trainkit.config.loading import opennmt_keys as keys
from trainkit.config.loading.diagnostics import diagnose, section_at
from trainkit.config.loading.document import Document
from trainkit.config.loading.resolved import to_yaml
from trainkit.config.recipe import Recipe
from trainkit.config.sections.data import CorpusConfig, is_validation
from trainkit.config.sections.root import DEFAULT_CONTEXT_LENGTH
from trainkit.config.sections.transform_options import FIRST_CLEAN_DEFAULTS
from trainkit.config.sections.transforms import BUILT_IN
from trainkit.console import escape_line
from trainkit.errors import UserError
from trainkit.options import MAX_LAYERS, did_you_mean

Value = TypeVar("Value")

_SECTIONS = ("transforms_configs", "model", "objective", "training", "inference")
_HEADINGS = {
    "no_equivalent": "NO EQUIVALENT. The run below is different without these:",
    "differences": "Changed:",
    "no_effect": "Left out, with no effect on the run:",
}
# OpenNMT-py limits no example's length, but its table of sinusoids ends here.
_LONGEST_SEQUENCE = 5000


def is_opennmt(document: Document) -> bool:
    """A few misplaced keys in a trainkit recipe are better served by an error for each."""
    values, root = document.values, document.root
    sections = (document.origin_of((name,)) for name in _SECTIONS if isinstance(values.get(name), dict))
    # Overrides may add sections.
    if any(origin.file or origin == root for origin in sections) or not isinstance(values.get("data"), dict):
        return False
    return len(keys.ALL & values.keys() - Recipe.model_fields.keys()) > 1 and any(
        key in values for key in keys.TELLTALES
    )


@dataclass(frozen=True)
class Conversion:
    """`notes` are sentences, by the keys of `_HEADINGS`. Scalars in `recipe` are text, as in a document."""

    recipe: dict[str, Any]
    notes: dict[str, list[str]]

    @property
    def text(self) -> str:
        """The recipe as YAML, under its notes as comments."""
        lines = ["# Converted from an OpenNMT-py recipe."]
        for kind, heading in _HEADINGS.items():
            lines += ["#", f"# {heading}"] if self.notes[kind] else []
            for note in self.notes[kind]:
                lines += textwrap.wrap(
                    note, 110, initial_indent="# - ", subsequent_indent="#   ", break_on_hyphens=False
                )
        return "\n".join([*lines, "", to_yaml(self.recipe, as_written=True)])


class OpenNMTRecipeError(UserError):
    """The recipe is OpenNMT-py's. `conversion` is trainkit's equivalent."""

    def __init__(self, document: Document) -> None:
        self.document, file = document, document.root.file
        command = f"trainkit check -c {shlex.quote(str(file)) if file else 'RECIPE'} > trainkit-recipe.yaml"
        super().__init__(f"{file or 'this'} is an OpenNMT-py recipe; `{command}` writes the equivalent one")

    def __reduce__(self) -> tuple[type, tuple[Document]]:
        return OpenNMTRecipeError, (self.document,)

    @cached_property
    def conversion(self) -> Conversion:
        return convert(self.document)


def convert(document: Document) -> Conversion:
    """Each step takes the keys that it reads out of `flat`, and whatever is left gets a note."""
    flat = _Flat(document)
    own = {name: flat.take(name) for name in _SECTIONS if isinstance(flat.left.get(name), dict)}
    is_lm = flat.take("model_task") == "lm"
    top = _top_level(flat, is_lm)
    data = _corpora(flat, is_lm)
    lists = [corpus.get("transforms", top.get("transforms", [])) for corpus in data.values()]
    transforms = _transform_options(flat, dict.fromkeys(name for each in lists for name in each), is_lm)
    model, training = _model(flat, is_lm), _training(flat)
    trained = {name: each for name, each in zip(data, lists, strict=True) if name != "valid"}
    if not any("path_txt" in data[name] for name in trained):
        is_filtered = all("filtertoolong" in each for each in trained.values())
        training |= _context_length(flat, transforms.get("filtertoolong", {}) if is_filtered else None)
    if "num_experts" in model.get("decoder", {}):
        training["router_aux_loss_coef"] = 0
    sections = {"transforms_configs": transforms, "data": data, "model": model, "training": training}
    if top.get("valid_metrics"):
        sections["inference"] = {"beam_size": 1}
        reason = "OpenNMT-py validates greedily. `predict` starts from this too, so give it --beam-size 5"
        flat.note("differences", "inference.beam_size is 1", reason)
    converted = Document(document.root, top | {name: each for name, each in sections.items() if each})
    converted.overlay(Document(document.root, own))
    _note_the_rest(flat)
    return Conversion(converted.values, flat.sentences())


class _Flat:
    """The keys that are still to be converted, and the notes so far."""

    def __init__(self, document: Document) -> None:
        self.document, self.left = document, deepcopy(document.values)
        self._notes: dict[str, dict[str, list[str]]] = {kind: {} for kind in _HEADINGS}
        for problem in document.problems:
            if "is already set" not in problem.message:
                raise UserError(str(problem))
            self.note("differences", ".".join(map(str, problem.path)), "of two values, the last one counts")

    def take(self, key: str, default: Any = None) -> Any:
        return self.left.pop(key, default)

    def take_all(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self.take(name) for name in names if name in self.left}

    def typed(self, key: str, default: Value) -> Value:
        """The value as written, even if it has been taken, in the type of `default`."""
        try:
            return TypeAdapter(type(default)).validate_python(self.document.values.get(key, default))
        except ValidationError as invalid:
            raise UserError(
                str(self.document.problem((key,), diagnose(Recipe, invalid.errors()[0])))
            ) from None

    def read(self, key: str, default: Value) -> Value:
        self.take(key)
        return self.typed(key, default)

    def note(self, kind: str, subject: str, reason: str) -> None:
        self._notes[kind].setdefault(reason, []).append(subject)

    def drop(self, kind: str, names: Iterable[str], reason: str) -> None:
        for name, value in self.take_all(names).items():
            self.note(kind, _setting(name, value), reason)

    def sentences(self) -> dict[str, list[str]]:
        return {
            kind: [_printable(f"{', '.join(dict.fromkeys(each))}: {why}.") for why, each in notes.items()]
            for kind, notes in self._notes.items()
        }


def _setting(key: str, value: Any) -> str:
    shown = f"[{', '.join(map(str, value))}]" if isinstance(value, list) else value
    return f"`{key}: {shown}`"


def _printable(text: str) -> str:
    """A line break in a value would end its comment."""
    return " ".join(escape_line(text).split())


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _top_level(flat: _Flat, is_lm: bool) -> dict[str, Any]:
    later = {"data", *_SECTIONS, *(() if flat.typed("n_sample", 0) else ["save_data"])}
    if is_lm or flat.typed("share_vocab", False):
        names = ("tgt_vocab", "tgt_vocab_size", "tgt_words_min_frequency")
        flat.drop("no_effect", names, "with one vocabulary, the src_ key decides")
    top = flat.take_all([key for key in flat.left if key in Recipe.model_fields and key not in later])
    if "transforms" in top:
        top["transforms"] = _offered(flat, top["transforms"])
    return {key: value for key, value in top.items() if (key, value) != ("log_file", "")}


def _offered(flat: _Flat, transforms: Any) -> list[str]:
    for name in (names := list(map(str, _as_list(transforms)))):
        if name not in BUILT_IN:
            flat.note("no_equivalent", f"`{name}`", "trainkit has no such transform")
    return [name for name in names if name in BUILT_IN]


def _corpora(flat: _Flat, is_lm: bool) -> dict[str, dict[str, Any]]:
    corpora, written = {}, flat.take("data")
    for name, corpus in written.items():
        if not isinstance(corpus, dict):
            raise UserError(str(flat.document.problem(("data", name), "must be a section of indented keys")))
        lacking = {
            "path_align": keys.MISSING["lambda_align"],
            "langid": "`clean` does not identify languages, but `trainkit filter` does",
        }
        for key in [each for each in corpus if each not in CorpusConfig.model_fields]:
            setting = _setting(f"data.{name}.{key}", value := corpus.pop(key))
            if key in lacking and value:
                flat.note("no_equivalent", setting, lacking[key])
            else:
                flat.note("no_effect", setting, "OpenNMT-py does not read it in a corpus")
        if is_lm and (target := corpus.pop("path_tgt", None)):
            kind = "no_effect" if target == corpus.get("path_src") else "no_equivalent"
            flat.note(kind, _setting(f"data.{name}.path_tgt", target), "a language model predicts path_src")
        if "path_txt" in corpus:
            reason = (
                "running text is cut into windows of training.context_length tokens, not 8,192 characters"
            )
            flat.note("differences", f"data.{name}.path_txt", reason)
        if "transforms" in corpus:
            corpus["transforms"] = _offered(flat, corpus["transforms"])
        new_name = name
        while new_name != "valid" and (is_validation(new_name) or (new_name != name and new_name in written)):
            new_name = f"train_{new_name}"
        if new_name != name:
            flat.note("differences", f"{name} is now {new_name}", "trainkit would validate on valid_*")
        corpora[new_name] = corpus
    return corpora


def _transform_options(flat: _Flat, used: Iterable[str], is_lm: bool) -> dict[str, dict[str, Any]]:
    configs = {}
    for name in used:
        options = flat.take_all(keys.TRANSFORMS.get(name, ()))
        known = section_at(Recipe, ("transforms_configs", name, "")).model_fields
        for key in [each for each in options if each not in known]:
            setting = _setting(key, options.pop(key))
            flat.note("no_equivalent", setting, f"trainkit's {name} has no such option")
        if name == "clean":
            options = dict(FIRST_CLEAN_DEFAULTS)
        elif name == "filtertoolong":
            options = _length_limits(flat, is_lm)
        elif name == "onmt_tokenize" and not is_lm:
            # Unset, trainkit's would follow the source's.
            unset = {"subword_type": "none", "onmttok_kwargs": {"mode": "none"}}
            for key in (each for each in unset if f"src_{each}" in options):
                options.setdefault(f"tgt_{key}", unset[key])
        configs[name] = options
    return {name: options for name, options in configs.items() if options}


def _length_limits(flat: _Flat, is_lm: bool) -> dict[str, Any]:
    source, target = flat.typed("src_seq_length", 192), flat.typed("tgt_seq_length", 192) - 2
    limit = f"filtertoolong keeps targets of up to {target} tokens"
    flat.note("differences", limit, "OpenNMT-py's tgt_seq_length counts the start and end tokens")
    if is_lm:  # A line is its own target there.
        source = target = min(source, target)
    return {"src_seq_length": source, "tgt_seq_length": target}


def _context_length(flat: _Flat, limits: dict[str, int] | None) -> dict[str, Any]:
    length = max(limits.values()) + 2 if limits else _LONGEST_SEQUENCE
    if length <= DEFAULT_CONTEXT_LENGTH:
        return {}
    reason = f"OpenNMT-py keeps long examples, and trainkit would drop those over {DEFAULT_CONTEXT_LENGTH}"
    flat.note("differences", f"training.context_length is {length}", reason)
    return {"context_length": length}


def _model(flat: _Flat, is_lm: bool) -> dict[str, Any]:
    model: dict[str, Any] = {"architecture": "transformer_lm" if is_lm else "transformer"}
    if is_lm:
        names = ("encoder_type", "enc_layers", "share_embeddings", "freeze_word_vecs_enc")
        flat.drop("no_effect", names, "a language model has no encoder")
    stacks = ("decoder",) if is_lm else ("encoder", "decoder")
    kinds = {f"{stack}_type": flat.read(f"{stack}_type", "rnn") for stack in stacks}
    if others := {key: kind for key, kind in kinds.items() if kind not in ("transformer", "transformer_lm")}:
        _note_other_model(flat, others)
    else:
        model |= _transformer(flat, stacks)
    embeddings = flat.take_all(keys.FROZEN_EMBEDDINGS)
    return model | flat.take_all(keys.TIES) | ({"embeddings": embeddings} if embeddings else {})


def _note_other_model(flat: _Flat, kinds: dict[str, str]) -> None:
    written = flat.document.values
    if written.get("train_from") and not kinds.keys() & written.keys():
        reason = "it is in the checkpoint of train_from, so trainkit's default transformer takes its place"
        flat.note("no_equivalent", "the model's shape", reason)
    else:
        reason = (
            "trainkit has no RNN, CNN or other model but the transformer. Its default transformer takes this"
            " one's place, so choose `model:`, the optimizer and the learning rate anew"
        )
        for key, kind in kinds.items():
            flat.note("no_equivalent", _setting(key, kind) + " (the default)" * (key not in written), reason)
    flat.drop("no_equivalent", (*keys.SHAPE, *keys.OTHER_MODELS), "a setting of the model that is replaced")


def _transformer(flat: _Flat, stacks: tuple[str, ...]) -> dict[str, Any]:
    both = flat.read("layers", -1)
    if both > 0:
        flat.drop("no_effect", ("enc_layers", "dec_layers"), "`layers` overrides it")
    layers = {stack: both if both > 0 else flat.read(f"{stack[:3]}_layers", 2) for stack in stacks}
    parts: dict[str, dict[str, Any]] = {stack: {} for stack in stacks}
    model: dict[str, Any] = {"layers": layers["decoder"], "hidden_size": _width(flat)}
    if layers.get("encoder", layers["decoder"]) != layers["decoder"]:
        parts["encoder"]["layers"] = layers["encoder"]
    model |= flat.take_all(keys.MODEL)
    model.setdefault("norm_eps", "1e-6")
    if flat.typed("add_qkvbias", False):
        model["add_final_linear_bias"] = True
    # OpenNMT-py's `silu` is SwiGLU.
    if (activation := flat.read("pos_ffn_activation_fn", "relu")) != "relu":
        model["mlp_activation_fn"] = "gated-silu" if activation == "silu" else activation
    if heads_kv := max(flat.read("num_kv", 0), flat.read("multiquery", False)):
        model["heads_kv"] = int(heads_kv)
    if (attention := flat.read("self_attn_type", "scaled-dot")) not in ("scaled-dot", "scaled-dot-flash"):
        flat.note("no_equivalent", _setting("self_attn_type", attention), keys.MISSING["aan_useffn"])
    if flat.read("parallel_residual", False):
        model["parallel_residual"] = True
        if flat.read("shared_layer_norm", False) or len(stacks) > 1:
            reason = "in trainkit's parallel blocks, each sublayer has a norm layer of its own"
            flat.note("no_equivalent", "the shared norm layers of parallel_residual", reason)
    # OpenNMT-py's window does not count the token itself.
    if window := flat.read("sliding_window", 0):
        parts["decoder"]["sliding_window"] = window + 1
    if experts := flat.read("num_experts", 0):
        parts["decoder"] |= {"num_experts": experts, **flat.take_all(["num_experts_per_tok"])}
    if not (positions := _positions(flat)):
        reason = "without position_encoding or max_relative_positions, a model has no positions"
        flat.note("differences", "nope_layers lists every layer", reason)
        for stack, count in layers.items():
            parts[stack]["nope_layers"] = list(range(min(count, MAX_LAYERS)))
    model |= positions or {"position_encoding_type": "Rotary"}
    return model | {stack: part for stack, part in parts.items() if part}


def _width(flat: _Flat) -> int:
    sizes = {key: flat.read(key, -1) for key in ("hidden_size", "dec_hid_size", "enc_hid_size")}
    if max(sizes.values()) <= 0:
        sizes = {key: flat.read(key, -1) for key in ("rnn_size", "dec_rnn_size", "enc_rnn_size")}
    width = next((size for size in sizes.values() if size > 0), 500)
    sizes |= {key: flat.read(key, -1) for key in ("word_vec_size", "src_word_vec_size", "tgt_word_vec_size")}
    for key, size in sizes.items():
        if 0 < size != width:
            flat.note("no_equivalent", _setting(key, size), f"embeddings and blocks are all {width} wide")
    return width


def _positions(flat: _Flat) -> dict[str, Any] | None:
    """None if the model has none."""
    relative, buckets = flat.read("max_relative_positions", 0), flat.read("relative_positions_buckets", 0)
    if flat.read("position_encoding", False):
        if relative or buckets:
            flat.note("no_equivalent", "relative positions", "position_encoding excludes them")
        return {"position_encoding_type": flat.take("position_encoding_type", "SinusoidalInterleaved")}
    if not (relative or buckets):
        return None
    if relative != -1 or buckets:
        reason = "trainkit has no Shaw, T5 or ALiBi positions, so rotary ones take their place"
        key, value = (
            ("relative_positions_buckets", buckets) if buckets else ("max_relative_positions", relative)
        )
        flat.note("no_equivalent", _setting(key, value), reason)
    rope = {"rotary_interleave": False} | flat.take_all(keys.ROTARY)
    return {"position_encoding_type": "Rotary", "rope_config": rope}


def _training(flat: _Flat) -> dict[str, Any]:
    if flat.typed("single_pass", False):
        flat.drop("no_effect", ["train_steps"], "single_pass overrides it")
    # Listing the ranks would demand GPUs of whichever machine checks the recipe.
    if len(_as_list(flat.left.get("gpu_ranks", []))) == flat.typed("world_size", 1):
        flat.drop("no_effect", ["gpu_ranks"], "trainkit starts all of world_size, on GPUs if there are any")
    training = {"model_path": flat.take("save_model", "model")} | flat.take_all(keys.TRAINING)
    if "model_dtype" in flat.left:
        training["compute_dtype"] = flat.take("model_dtype")
    if flat.typed("keep_checkpoint", -1) == 0:
        training["keep_checkpoint"] = 1
        flat.note("differences", "keep_checkpoint is 1", "trainkit always saves the last step")
    optim = flat.typed("optim", "sgd")
    if optim == "fusedadam":
        training["optim"] = "adam"
        flat.note("differences", "`optim: fusedadam` is now `adam`", "the update is the same, without Apex")
    elif "adamw" in optim:
        training["weight_decay"] = 0.01  # OpenNMT-py has no key for it.
    elif optim == "adafactor":
        flat.note(
            "differences", "`optim: adafactor`", "OpenNMT-py has its own variant, so the updates differ"
        )
    if training.get("batch_type") == "tokens":
        reason = "trainkit counts no padding, so the same batch_size holds more text"
        flat.note("differences", "`batch_type: tokens`", reason)
    return training | _initial_weights(flat) | _criterion(flat)


def _initial_weights(flat: _Flat) -> dict[str, Any]:
    if flat.left.get("train_from"):
        reason = (
            "trainkit cannot read OpenNMT-py's checkpoints, so this run starts from random weights. To"
            " fine-tune, name a Hugging Face, eole or trainkit model as training.train_from"
        )
        flat.drop("no_equivalent", ["train_from"], reason)
        flat.drop("no_equivalent", keys.FINE_TUNING, "set it under `training:` once there is a train_from")
    flat.take("train_from")
    weights: dict[str, Any] = {}
    changes_training = ("freeze_encoder", "freeze_decoder", "lora_layers", "lora_embedding", "quant_layers")
    asked = [key for key in changes_training if not _is_off(key, flat.left.get(key, ""))]
    flat.drop("no_equivalent", asked, "it would fix weights at random values; set it with a train_from")
    if flat.typed("param_init", 0.1):
        weights |= flat.take_all(["param_init"])
        if flat.read("param_init_glorot", False):
            reason = "OpenNMT-py 3.5 needs `param_init: 0` for it; or set param_init_method: xavier_uniform"
            flat.note("no_effect", "`param_init_glorot: true`", reason)
    else:
        flat.take_all(["param_init", "param_init_glorot"])
        weights["param_init_method"] = "xavier_uniform"
    both = flat.take("both_embeddings")
    for side, stack in (("src", "enc"), ("tgt", "dec")):
        if vectors := flat.take(f"{side}_embeddings", both):
            weights[f"pre_word_vecs_{stack}"] = vectors
    return weights


def _criterion(flat: _Flat) -> dict[str, Any]:
    criteria = _as_list(flat.take("early_stopping_criteria", []))
    if len(criteria) == 1:
        return {"early_stopping_criteria": criteria[0]}
    if flat.typed("early_stopping", 0) or criteria:
        reason = "OpenNMT-py follows both ppl and accuracy, and trainkit follows one score"
        flat.note("differences", "early stopping follows ppl", reason)
    return {}


def _is_off(key: str, value: Any) -> bool:
    return value == keys.OFF.get(key) or str(value).lower() in ("", "0", "0.0", "false", "no", "none", "[]")


def _note_the_rest(flat: _Flat) -> None:
    for key, value in list(flat.left.items()):
        if key in keys.MISSING and not _is_off(key, value):
            flat.drop("no_equivalent", [key], keys.MISSING[key])
        elif key in keys.MISSING:
            flat.drop("no_effect", [key], "this value asks for nothing")
        elif key in keys.ALL:
            flat.drop("no_effect", [key], keys.IDLE.get(key, "another key overrides it"))
        else:
            guess = did_you_mean(key, sorted({*keys.ALL, *Recipe.model_fields}))
            hint = f" ({guess})" if guess else ""
            setting = _setting(key, flat.take(key)) + hint
            flat.note("no_effect", setting, "OpenNMT-py 3.5 does not know such a key, and ignores it")
