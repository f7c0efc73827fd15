"""All of a model folder but its weights: `config.json`, and the tokenizer's files."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from trainkit.config.adapters import AdapterSpec
from trainkit.config.inference import InferenceConfig
from trainkit.config.model import ModelSpec
from trainkit.config.quantization import Quantization, Scheme
from trainkit.data.codec import TextCodec
from trainkit.errors import UserError
from trainkit.formats.codec_files import VOCABULARY_FILE, read_codec, write_codec
from trainkit.formats.generation import with_acting_settings
from trainkit.runs.manifest import check_format_version
from trainkit.storage import read_json, write_json

# Version 2 only adds keys: a published tokenizer, the lineage, an adapter, quantization and how
# tables were read.
FORMAT_VERSION = 2

CONFIG_FILE = "config.json"


@dataclass(frozen=True)
class HFOrigin:
    """The config.json and the generation settings of the published model that this one is, or comes from.

    `lacking` are the generation settings that trainkit does without, and `notices` say what training does.
    """

    config: dict[str, Any]
    generation: dict[str, Any]
    lacking: list[str]
    notices: list[str]


@dataclass(frozen=True)
class Adapter:
    """`base` is a folder or `hub/name@commit`. Only an adapter from elsewhere lacks its fingerprint."""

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
    """`dropout` has the last rates that the model was trained with, by recipe key, if they are known.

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
        """None for a weight that is stored as plain numbers."""
        module, _, kind = weight.rpartition(".")
        return self.quantization.schemes.get(module) if self.quantization and kind == "weight" else None

    @property
    def folded(self) -> "ModelDescription":
        """Of the plain model that results when the adapter is folded into its base, and all is unpacked."""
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
            "architecture": self.architecture.model_dump(),
            "context_length": self.context_length,
            "running_text": self.knows_running_text,
            **write_codec(folder, self.codec),
            "inference": self.inference.model_dump(exclude_unset=True),
            "dropout": self.dropout,
            "reading": asdict(self.reading),
            "lineage": self.lineage and asdict(self.lineage),
            "adapter": adapter and vars(adapter) | {"adaptation": adapter.adaptation.model_dump()},
            "quantization": self.quantization and self.quantization.model_dump(),
        }
        write_json(folder / CONFIG_FILE, config)

    @classmethod
    def read(cls, folder: Path) -> "ModelDescription":
        config = read_json(folder / CONFIG_FILE)
        try:
            check_format_version(config["format_version"], FORMAT_VERSION, folder)
            architecture = ModelSpec.model_validate(config["architecture"])
            lineage, adapter = config.get("lineage"), config.get("adapter")
            inference = config["inference"]
            if lineage:
                inference, lineage["lacking"] = with_acting_settings(
                    lineage["generation"], inference, lineage["lacking"]
                )
            return cls(
                architecture,
                read_codec(folder, config, translates=architecture.encoder is not None),
                config["context_length"],
                InferenceConfig.model_validate(inference),
                config["step"],
                config.get("running_text", False),
                config.get("dropout", {}),
                DataSettings(**config.get("reading", {})),
                lineage and HFOrigin(**lineage),
                adapter
                and Adapter(**adapter | {"adaptation": AdapterSpec.model_validate(adapter["adaptation"])}),
                Quantization.model_validate(config["quantization"]) if config.get("quantization") else None,
            )
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            raise UserError(f"{folder}: {CONFIG_FILE} or {VOCABULARY_FILE} is damaged: {reason}") from error
