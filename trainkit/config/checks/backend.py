"""What a recipe may not ask of a model on the `transformers` back end."""

from collections.abc import Iterator

from trainkit.config.sections.root import RecipeKeys
from trainkit.config.sections.training import TrainingConfig
from trainkit.families.registry import find_modules
from trainkit.options import Diagnostic, under
from trainkit.specs.backend import TransformersSpec

# Each key that needs the native block, with the value at which it is off.
_NATIVE_KEYS = {
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "sequence_parallel_size": 1,
    "expert_parallel_size": 1,
    "parallel_mode": "data_parallel",
    "torch_compile": False,
    "freeze_encoder": False,
    "freeze_decoder": False,
    "profile": False,
    "profile_layers": False,
    "profile_trace_steps": 0,
    "profile_interval": 0,
    "attention_entropy_types": None,
    "attention_entropy_layers": None,
}
_RATE_KEYS = ("dropout", "attention_dropout", "activation_dropout", "embedding_dropout")
_NEEDS_NATIVE = "needs the native back end, and train_from's model runs on transformers"


def backend_conflicts(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    """Those that the recipe alone shows."""
    return under("training", _training_conflicts(recipe.training))


def _training_conflicts(training: TrainingConfig) -> Iterator[Diagnostic]:
    if not training.train_from:
        yield Diagnostic("backend", "`transformers` runs a published model, so it needs train_from")
        return
    for key, off in _NATIVE_KEYS.items():
        if getattr(training, key, off) != off:
            hint = "; zero_stage shards any model" if "parallel" in key else "; leave it out"
            yield Diagnostic(key, _NEEDS_NATIVE + hint)
    for key in ("log_attention_entropy", "router_aux_loss_coef"):
        if training.given(key) and getattr(training, key):
            yield Diagnostic(key, f"{_NEEDS_NATIVE}; leave it out")
    if {"mha", "ffn"} & set(training.use_ckpting):
        yield Diagnostic("use_ckpting", f"{_NEEDS_NATIVE}, unless it is `block` or `lora`")
    if len(training.dropout_steps) > 1:
        yield Diagnostic("dropout_steps", f"{_NEEDS_NATIVE}; give one rate for the whole run")
    if training.quant_layers and not training.has_lora:
        yield Diagnostic("quant_layers", f"without lora_layers {_NEEDS_NATIVE}; add lora_layers")


def backend_warnings(recipe: RecipeKeys) -> Iterator[Diagnostic]:
    keys = ("self_attn_backend", "attention_entropy_aggregation")
    return under("training", recipe.training.unused("on the transformers back end", *keys))


def changed_rates(training: TrainingConfig, architecture: TransformersSpec) -> dict[str, float]:
    """The recipe's rates that are not the model's own. Each replaces all of its kind in the config."""
    rates = (
        training.dropout[0],
        training.attention_dropout[0],
        training.activation_dropout,
        training.embedding_dropout,
    )
    pairs = zip(_RATE_KEYS, rates, strict=True)
    return {key: rate for key, rate in pairs if rate is not None and rate != architecture.rate(key)}


def model_conflicts(recipe: RecipeKeys, architecture: TransformersSpec) -> Iterator[Diagnostic]:
    """Those that depend on the model, which has been probed unless this is a preview."""
    training, model = recipe.training, f"this {architecture.model_type} model"
    if architecture.probed and (error := architecture.probed.training_error):
        yield Diagnostic("training.train_from", f"{model} fails on a short text in training mode ({error})")
    for key in changed_rates(training, architecture).keys() - architecture.rates.keys():
        known = ", ".join(f"{each} sets {' and '.join(keys)}" for each, keys in architecture.rates.items())
        message = f"the config of {model} has no such rate{f' ({known})' * bool(known)}; leave it out"
        yield Diagnostic(f"training.{key}", message)
    if training.compute_dtype in architecture.needs_fp32 and not training.use_amp:
        message = f"must be true, as {model} keeps some weights in fp32"
        yield Diagnostic("training.use_amp", message)
    if recipe.objective.needs.has_score and architecture.probed and architecture.probed.has_own_head:
        yield Diagnostic("objective.type", architecture.lacks("a reward model on a head like this one"))
    for name in (*training.lora_layers, *training.quant_layers):
        is_fixed = any(f".{name}." in f".{each}." for each in architecture.unadaptable)
        if is_fixed and not find_modules([name], architecture, "linear"):
            message = f"no adapter reaches `{name}`, whose weights {model} reads itself; leave it out"
            yield Diagnostic("training.lora_layers", message)
            return
    yield from under("training", training.layer_conflicts(architecture))
