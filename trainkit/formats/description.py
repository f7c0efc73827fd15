"""`ModelDescription`: a model folder's `config.json` and tokenizer, which is all but its weights."""

from dataclasses import asdict, dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

from trainkit.config.sections.adapters import AdapterSpec
from trainkit.config.sections.inference import InferenceConfig
from trainkit.config.sections.tokenizers import Side, SpecialTokens
from trainkit.config.sections.transform_options import TransformKeys
from trainkit.config.sections.transforms import BUILT_IN, FILE_KEYS_BY_NAME, TransformsConfig, is_plugin
from trainkit.data.codec.base import NativeCodec, TextCodec
from trainkit.data.codec.hf import Framing, HFCodec
from trainkit.data.transforms.pair_lists import load_pair_lists, save_pair_lists
from trainkit.errors import UserError
from trainkit.formats.hf.generation import with_acting_settings
from trainkit.formats.migrations import migrate_config
from trainkit.options import MAX_VOCABULARY
from trainkit.runs.manifest import check_format_version
from trainkit.specs.backend import TransformersSpec, backend_of
from trainkit.specs.model import ModelSpec
from trainkit.specs.quantization import Quantization, Scheme
from trainkit.storage import read_json, write_json
from trainkit.tokenization.bpe import Merges
from trainkit.tokenization.hf import HFTokenizer
from trainkit.tokenization.sentencepiece import SubwordModel
from trainkit.tokenization.vocabulary import Vocabulary

# What older versions lack is in `migrations.py`.
FORMAT_VERSION = 2
CONFIG_FILE = "config.json"
VOCABULARY_FILE = "vocab.json"
CARRIED_FILE = "carried.safetensors"

_CODES_SUFFIX = ".codes"
_SENTENCE_FAMILIES = ("marian", "m2m_100", "nllb-moe", "fsmt")


@dataclass(frozen=True)
class HFOrigin:
    """The config.json and the generation settings of the Hugging Face model that this one is, or comes from.

    `lacking` are the generation settings that trainkit does without, and `notices` say what training does.
    """

    config: dict[str, Any]
    generation: dict[str, Any]
    lacking: list[str]
    notices: list[str]
    carried: Path | None = field(default=None, compare=False)
    """Where any vision weights are: the Hugging Face folder, or a native one's file. It is not stored."""
    carried_names: list[str] | None = None
    """Their stored names, on the `transformers` back end. A native family knows its own."""


@dataclass(frozen=True)
class Adapter:
    """An adapter's shape and base. `base` is a folder or `hub/name@commit`.

    Only an adapter that another tool wrote lacks the fingerprint.
    """

    adaptation: AdapterSpec
    base: str
    base_fingerprint: str | None


@dataclass(frozen=True)
class DataSettings:
    """How training read its examples, so that scoring can do the same. `fields` is None without a table."""

    fields: dict[str, str] | None = None
    masks_prompts: bool | None = None


@dataclass(frozen=True)
class ModelDescription:
    """A model without its weights.

    `dropout` has the last rates that the model was trained with, by recipe key, if they are known.
    `quantization` is that of the stored weights: under an adapter, of its base's.
    """

    architecture: ModelSpec
    codec: TextCodec
    context_length: int
    inference: InferenceConfig
    step: int = 0
    knows_running_text: bool = False
    dropout: dict[str, float] = field(default_factory=dict)
    reading: DataSettings = DataSettings()
    lineage: HFOrigin | None = None
    adapter: Adapter | None = None
    quantization: Quantization | None = None

    def scheme_of(self, weight: str) -> Scheme | None:
        """How a weight is quantized, or None if it is not."""
        module, _, kind = weight.rpartition(".")
        return self.quantization.schemes.get(module) if self.quantization and kind == "weight" else None

    def splits_sentences(self, config: InferenceConfig) -> bool:
        """Whether a line's sentences are translated one by one. T5, BART and the like read whole texts."""
        if config.split_sentences is not None:
            return config.split_sentences
        family = self.lineage.config.get("model_type") if self.lineage else None
        changes_language = bool(self.codec.languages) and config.src_lang != config.tgt_lang
        return self.codec.translates and (family in (None, *_SENTENCE_FAMILIES) or changes_language)

    def check_decoding(self, config: InferenceConfig) -> None:
        """Raises if a key asks for what this model lacks."""
        keys = config.model_dump(include={"split_sentences", "replace_unk", "coverage_penalty"})
        asked = [key for key, value in keys.items() if value and value != "none"]
        if asked and not self.codec.translates:
            raise UserError(
                f"{asked[0]} is for translation models, and this is a language model; leave it out"
            )
        if "coverage_penalty" in asked and backend_of(self.architecture) != "native":
            raise UserError("coverage_penalty needs attention weights, which only a native model gives")

    @property
    def folded(self) -> "ModelDescription":
        """The plain model that results from merging the adapter into its base, and dequantizing."""
        architecture = (
            self.adapter.adaptation.folded(self.architecture) if self.adapter else self.architecture
        )
        return replace(self, architecture=architecture, adapter=None, quantization=None)

    def write(self, folder: Path) -> None:
        adapter = self.adapter
        config = {
            "format": "trainkit",
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "backend": backend_of(self.architecture),
            "architecture": self.architecture.model_dump(),
            "context_length": self.context_length,
            "running_text": self.knows_running_text,
            **write_codec(folder, self.codec),
            "inference": self.inference.model_dump(exclude_unset=True),
            "dropout": self.dropout,
            "reading": asdict(self.reading),
            "lineage": self.lineage
            and {key: each for key, each in asdict(self.lineage).items() if key != "carried"},
            "adapter": adapter and vars(adapter) | {"adaptation": adapter.adaptation.model_dump()},
            "quantization": self.quantization and self.quantization.model_dump(),
        }
        if self.lineage:
            from trainkit.formats.hf.carried import write_carried

            write_carried(self.lineage, folder)
        write_json(folder / CONFIG_FILE, config)

    def written_to(self, folder: Path) -> "ModelDescription":
        """The description once that folder holds it, and with it the weights that it carries."""
        return replace(self, lineage=self.lineage and replace(self.lineage, carried=folder / CARRIED_FILE))

    @classmethod
    def read(cls, folder: Path) -> "ModelDescription":
        config = read_json(folder / CONFIG_FILE)
        try:
            check_format_version(config["format_version"], FORMAT_VERSION, folder)
            config = migrate_config(config)
            kind = {"native": ModelSpec, "transformers": TransformersSpec}[config["backend"]]
            architecture = kind.model_validate(config["architecture"])
            lineage, adapter = config["lineage"], config["adapter"]
            inference = config["inference"]
            if lineage:
                inference, lineage["lacking"] = with_acting_settings(
                    lineage["generation"], inference, lineage["lacking"]
                )
            codec = _read_tokenizer(folder, config, translates=architecture.encoder is not None)
            return cls(
                architecture,
                with_codec_settings(codec, config, folder),
                config["context_length"],
                InferenceConfig.model_validate(inference),
                config["step"],
                config["running_text"],
                config["dropout"],
                DataSettings(**config["reading"]),
                lineage and HFOrigin(**lineage, carried=folder / CARRIED_FILE),
                adapter
                and Adapter(**adapter | {"adaptation": AdapterSpec.model_validate(adapter["adaptation"])}),
                Quantization.model_validate(config["quantization"]) if config["quantization"] else None,
            )
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            raise UserError(f"{folder}: {CONFIG_FILE} or {VOCABULARY_FILE} is damaged: {reason}") from error


def write_codec(folder: Path, codec: TextCodec) -> dict[str, Any]:
    """Writes the tokenizer's files, and returns the codec's keys of config.json."""
    return _write_tokenizer(folder, codec) | codec_settings(codec, folder)


def codec_settings(codec: TextCodec, folder: Path) -> dict[str, Any]:
    """All of a codec but its tokenizer. The files that its transforms read are written to `folder`."""
    save_pair_lists(folder, codec.transforms, codec.pair_lists)
    # The folder holds copies of the files, and must not point at the machine that it was trained on.
    unsaved = FILE_KEYS_BY_NAME | dict.fromkeys(codec.options.plugins, True)
    options = codec.options.model_dump(exclude=unsaved, exclude_defaults=True)
    # With their defaults, which a later release of their package may change.
    plugins = {
        name: codec.options.of(name).model_dump(mode="json") for name in filter(is_plugin, codec.transforms)
    }
    return {
        "transforms": list(codec.transforms),
        "transforms_configs": options | plugins,
        "corpus_keys": codec.keys.model_dump(exclude_defaults=True),
        "answers": codec.answers,
        "affix_choices": codec.affix_choices,
    } | ({"markers": codec.markers} if codec.markers else {})


def _write_tokenizer(folder: Path, codec: TextCodec) -> dict[str, Any]:
    if isinstance(codec, HFCodec):
        codec.tokenizer.write(folder)
        today = codec.framing.today and codec.framing.today.isoformat()
        return {"published_tokenizer": asdict(codec.framing) | {"rows": codec.sizes[0], "today": today}}
    assert isinstance(codec, NativeCodec)
    files: dict[bytes, str] = {}
    for side, model in codec.subwords.items():
        name = f"bpe.{side}{_CODES_SUFFIX}" if isinstance(model, Merges) else f"sentencepiece.{side}.model"
        (folder / files.setdefault(model.serialized, name)).write_bytes(model.serialized)
    write_json(folder / VOCABULARY_FILE, {side: each.tokens for side, each in codec.vocabularies.items()})
    return {
        "special_tokens": codec.specials.model_dump(),
        "subword_models": {side: files[model.serialized] for side, model in codec.subwords.items()},
    }


def with_codec_settings(codec: TextCodec, config: dict[str, Any], folder: Path) -> TextCodec:
    """Applies the `codec_settings` that `folder` has stored."""
    for name in config["transforms"]:
        if name not in BUILT_IN and not is_plugin(name):
            raise UserError(
                f"{folder}: this model needs the transform {name}; install the package that offers it"
            )
    return replace(
        codec,
        transforms=config["transforms"],
        options=TransformsConfig.model_validate(config["transforms_configs"]),
        keys=TransformKeys.model_validate(config["corpus_keys"]),
        answers=config["answers"],
        affix_choices=config["affix_choices"],
        pair_lists=load_pair_lists(folder, config["transforms"]),
        markers=config.get("markers", {}),
    )


def _read_tokenizer(folder: Path, config: dict[str, Any], *, translates: bool) -> TextCodec:
    if stored := config["published_tokenizer"]:
        if stored["rows"] > MAX_VOCABULARY:
            raise ValueError(f"it has over {MAX_VOCABULARY:,} tokens")
        today = stored["today"] and date.fromisoformat(stored["today"])
        follows = stored.get("follows_tokenizer", False)
        framing = Framing(tuple(stored["stop_ids"]), stored["decoder_start_id"], today, follows)
        return HFCodec.of(HFTokenizer.load(folder), stored["rows"], framing, translates=translates)
    specials = SpecialTokens.model_validate(config["special_tokens"])
    tokens: dict[Side, list[str]] = read_json(folder / VOCABULARY_FILE)
    return NativeCodec(
        vocabularies={side: Vocabulary(each, specials.unk_token) for side, each in tokens.items()},
        subwords={
            side: (Merges if name.endswith(_CODES_SUFFIX) else SubwordModel).load(folder / Path(name).name)
            for side, name in config["subword_models"].items()
        },
        specials=specials,
        transforms=[],
        options=TransformsConfig(),
    )
