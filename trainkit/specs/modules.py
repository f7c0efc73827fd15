"""The modules of a transformer that hold weights, and the names by which a recipe picks them."""

from collections.abc import Iterable

from trainkit.options import did_you_mean
from trainkit.records import TokenKind
from trainkit.specs.block import Kind, ModuleSpec
from trainkit.specs.model import ModelSpec

ALL_LINEAR = "all-linear"
GENERATOR = "generator"

# Our name for a part of a module's path, and what the Hugging Face families call it.
_HF_NAMES = {
    "linear_query": "q_proj c_attn",
    "linear_keys": "k_proj c_attn",
    "linear_values": "v_proj c_attn",
    "final_linear": "o_proj out_proj c_proj",
    "gate_up_proj": "gate_proj fc1 c_fc",
    "down_proj": "fc2 c_proj",
    GENERATOR: "lm_head",
    "embeddings": "embed_tokens wte shared",
    "position_embeddings": "wpe",
    "layers": "h",
    "self_attn": "attn",
    "context_attn": "encoder_attn",
    "self_attn_norm": "input_layernorm self_attn_layer_norm ln_1",
    "context_attn_norm": "encoder_attn_layer_norm",
    "mlp_norm": "post_attention_layernorm final_layer_norm ln_2",
    "query_norm": "q_norm",
    "key_norm": "k_norm",
    "final_norm": "norm layer_norm ln_f",
}


def module_specs(architecture: ModelSpec, *, with_estimator: bool = False) -> dict[str, ModuleSpec]:
    """By their paths, in the model's order. A recipe cannot name the estimator's."""
    modules: dict[str, ModuleSpec] = {}
    for stack in architecture.stacks:
        modules[f"{stack}.embeddings"] = ModuleSpec("embedding", "colwise")
        if architecture.position_encoding_type == "Learned":
            modules[f"{stack}.position_embeddings"] = ModuleSpec("embedding", "replicated")
        for layer, block in enumerate(architecture.blocks(stack)):
            modules |= {f"{stack}.layers.{layer}.{path}": each for path, each in block.modules().items()}
        modules[f"{stack}.final_norm"] = ModuleSpec("norm", "replicated")
    modules[GENERATOR] = ModuleSpec("linear", "colwise")
    if with_estimator and architecture.add_estimator:
        modules |= {
            f"estimator.{each}": ModuleSpec("linear", "replicated") for each in ("first", "second", "output")
        }
    return modules


def modules_of(architecture: ModelSpec) -> dict[str, Kind]:
    return {path: each.kind for path, each in module_specs(architecture).items()}


def tokens_read(architecture: ModelSpec) -> dict[str, TokenKind]:
    """What the rows of each module's input are."""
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


def with_ties(architecture: ModelSpec, modules: Iterable[str]) -> set[str]:
    return {tied for module in modules for tied in tied_with(architecture, module)}


def untied(architecture: ModelSpec, module: str) -> ModelSpec:
    """The architecture in which no tie holds that `module` was part of."""
    if len(tied_with(architecture, module)) == 1:
        return architecture
    return architecture.model_copy(update={"share_embeddings": False, "share_decoder_embeddings": False})


def match_modules(names: Iterable[str], architecture: ModelSpec, kind: Kind | None = None) -> list[str]:
    """The modules of that kind that any of `names` picks, in the model's order."""
    names = list(names)
    return [
        path
        for path, each in modules_of(architecture).items()
        if kind in (None, each) and any(_picks(name, path, each) for name in names)
    ]


def _picks(name: str, path: str, kind: Kind) -> bool:
    """A name is any run of a path's parts, so `mlp` and `layers.3.self_attn.q_proj` both work."""
    if name == ALL_LINEAR:
        return kind == "linear" and path != GENERATOR
    wanted = name.removeprefix("model.").removeprefix("transformer.").split(".")
    spellings = [(part, *_HF_NAMES.get(part, "").split()) for part in path.split(".")]
    return any(
        all(word in own for word, own in zip(wanted, spellings[start:], strict=False))
        for start in range(len(spellings) - len(wanted) + 1)
    )


def no_match_reason(name: str, architecture: ModelSpec, kind: Kind | None) -> str:
    if kind and match_modules([name], architecture):
        hint = "lora_embedding adapts the embeddings, and modules_to_save trains any module in full"
        return f"`{name}` is not a linear layer; {hint}"
    own = short_names(path for path, each in modules_of(architecture).items() if kind in (None, each))
    known = [ALL_LINEAR, *own, *(other for each in own for other in _HF_NAMES.get(each, "").split())]
    choices = f"it has {', '.join(own)}; their Hugging Face names and {ALL_LINEAR} work too"
    return f"`{name}` matches no layer of this model; {did_you_mean(name, known) or choices}"


def short_names(paths: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(path.rpartition(".")[2] for path in paths))
