"""The modules of a transformer that hold weights, and the names by which a recipe selects them."""

import re
from collections.abc import Collection, Iterable, Mapping

from trainkit.options import did_you_mean
from trainkit.records import TokenKind
from trainkit.specs.backend import TransformersSpec
from trainkit.specs.block import Kind, ModuleSpec
from trainkit.specs.model import ModelSpec

ALL_LINEAR = "all-linear"
GENERATOR = "generator"

SCORE = "score.weight"
"""A reward model's only own weight."""

Aliases = Mapping[str, Collection[str]]
"""Other names for parts of a path, such as `q_proj`, each with the native parts that it means."""


def module_specs(architecture: ModelSpec, *, with_estimator: bool = False) -> dict[str, ModuleSpec]:
    """By their paths, in the model's order. A recipe cannot name the estimator's."""
    if isinstance(architecture, TransformersSpec):
        return {path: ModuleSpec(kind, "replicated") for path, kind in architecture.modules.items()}
    modules: dict[str, ModuleSpec] = {}
    norm = ModuleSpec("norm", "replicated")
    for stack, config in architecture.stacks.items():
        modules[f"{stack}.embeddings"] = ModuleSpec("embedding", "colwise")
        if architecture.position_encoding_type == "Learned":
            modules[f"{stack}.position_embeddings"] = ModuleSpec("embedding", "replicated")
        modules |= {f"{stack}.embedding_norm": norm} if config.embedding_norm else {}
        for layer, block in enumerate(architecture.blocks(stack)):
            modules |= {f"{stack}.layers.{layer}.{path}": each for path, each in block.modules().items()}
        modules |= {f"{stack}.final_norm": norm} if config.has_final_norm else {}
    modules[GENERATOR] = ModuleSpec("linear", "colwise")
    if with_estimator and architecture.add_estimator:
        for name in ("first", "second", "output"):
            modules[f"estimator.{name}"] = ModuleSpec("linear", "replicated")
    return modules


def modules_of(architecture: ModelSpec) -> dict[str, Kind]:
    return {path: each.kind for path, each in module_specs(architecture).items()}


def tokens_read(architecture: ModelSpec) -> dict[str, TokenKind]:
    """Which tokens each module's input has as its rows."""
    kinds: dict[str, TokenKind] = {
        path: "source" if each.reads_encoder or path.startswith("encoder.") else "target"
        for path, each in module_specs(architecture, with_estimator=True).items()
    }
    return kinds | {GENERATOR: "supervised"}


def tied_with(architecture: ModelSpec, module: str) -> list[str]:
    """The modules that share this one's weight, itself included. The weight goes by the first one's name."""
    tied = [
        *["encoder.embeddings"] * architecture.share_embeddings,
        "decoder.embeddings",
        *[GENERATOR] * architecture.share_decoder_embeddings,
    ]
    return tied if module in tied else [module]


def fixed_weights(architecture: ModelSpec) -> set[str]:
    """The parameters that no recipe trains. transformers holds them as buffers."""
    return {f"{GENERATOR}.bias"} if architecture.fixed_generator_bias else set()


def with_ties(architecture: ModelSpec, modules: Iterable[str]) -> set[str]:
    return {tied for module in modules for tied in tied_with(architecture, module)}


def untied(architecture: ModelSpec, module: str) -> ModelSpec:
    """The architecture without the weight tying that `module` is part of."""
    if len(tied_with(architecture, module)) == 1:
        return architecture
    return architecture.model_copy(update={"share_embeddings": False, "share_decoder_embeddings": False})


def match_modules(
    names: Iterable[str], architecture: ModelSpec, kind: Kind | None = None, aliases: Aliases | None = None
) -> list[str]:
    """The modules of that kind that any of `names` matches, in the model's order."""
    names = list(names)
    pattern = re.compile("|".join(_pattern(name, aliases or {}) for name in names) or "(?!)")
    takes_linear = ALL_LINEAR in names
    return [
        path
        for path, each in modules_of(architecture).items()
        if kind in (None, each)
        and ((takes_linear and each == "linear" and path != GENERATOR) or pattern.search(f".{path}."))
    ]


def _pattern(name: str, aliases: Aliases) -> str:
    """A name is any consecutive parts of a path, so `mlp` and `layers.3.self_attn.q_proj` both work.

    `experts.down_proj` is that of every expert.
    """
    pattern = ""
    for word in name.removeprefix("model.").removeprefix("transformer.").split("."):
        pattern += rf"\.(?:{'|'.join(map(re.escape, [word, *aliases.get(word, ())]))})"
        pattern += r"(?:\.\d+)?" if word == "experts" else ""
    return rf"{pattern}\."


def no_match_reason(name: str, architecture: ModelSpec, kind: Kind | None, aliases: Aliases) -> str:
    if kind and match_modules([name], architecture, None, aliases):
        hint = "lora_embedding adapts the embeddings, and modules_to_save trains any module in full"
        return f"`{name}` is not a linear layer; {hint}"
    native = short_names(path for path, each in modules_of(architecture).items() if kind in (None, each))
    known = [ALL_LINEAR, *native, *(alias for each in native for alias in aliases if each in aliases[alias])]
    others = f"their Hugging Face names and {ALL_LINEAR} work"
    others = f"{ALL_LINEAR} works" if isinstance(architecture, TransformersSpec) else others
    choices = f"it has {', '.join(native)}; {others} too"
    return f"`{name}` matches no layer of this model; {did_you_mean(name, known) or choices}"


def short_names(paths: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(path.rpartition(".")[2] for path in paths))
