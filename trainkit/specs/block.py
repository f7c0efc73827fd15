"""The layers of a transformer block, as plain data.

Each layer declares its modules, how tensor parallelism shards them, its quantization sites and its cost.
Other packages ask these specs, and spell no module's name themselves.
"""

from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from trainkit.specs.rope import RopeConfig

Kind = Literal["linear", "embedding", "norm", "router", "other"]
NormKind = Literal["standard", "rms", "gemma-rms"]

NormPosition = Literal["pre", "post", "output", "sandwich"]
"""Where a sublayer f has its norms: x + f(N(x)), N(x + f(x)), x + N(f(x)), or x + N'(f(N(x)))."""

Sharding = Literal["colwise", "rowwise", "replicated", "partial_grad"]
"""How tensor parallelism treats a module.

colwise: sharded by outputs (an embedding, by tokens). The gradient of a linear layer's input is all-reduced,
    and so are a norm's statistics.
rowwise: sharded by inputs. Its output is all-reduced.
replicated: held in full by every rank, and used on replicated activations.
partial_grad: held in full by every rank, but used on sharded activations, so its gradients are all-reduced.
"""


@dataclass(frozen=True)
class ModuleSpec:
    """A module that holds weights. `reads_encoder` marks one whose input is the encoder's output."""

    kind: Kind
    tp: Sharding
    reads_encoder: bool = False


@dataclass(frozen=True)
class Site:
    """Linear layers that read one input, which quantization treats as one taller matrix.

    Paths are relative to `block`. Scaling the outputs of `feeder` scales this input alike and changes nothing
    else, which AWQ needs. With `per_kv_head`, the query heads of a group read the same outputs of it.
    `expert` is the path of the expert that holds the layers, if one does. `is_output` marks the last layer of
    a sublayer or an expert.
    """

    layers: tuple[str, ...]
    feeder: str | None
    per_kv_head: bool = False
    block: str = ""
    expert: str | None = None
    is_output: bool = False

    @property
    def modules(self) -> list[str]:
        return [f"{self.block}.{each}" for each in self.layers]


@dataclass(frozen=True)
class Cost:
    """The multiplications of a forward pass: for each token, and for each query-key pair."""

    per_token: int
    per_pair: int = 0


class LayerSpec(Protocol):
    """A sublayer of a block: attention or a feed-forward layer."""

    def modules(self) -> dict[str, ModuleSpec]:
        """By their paths in the layer, in the order in which they compute."""

    def quant_sites(self, path: str, norm: str | None) -> list[Site]:
        """`path` is the layer's in its block. `norm` is the module that makes its input, if one does."""

    def cost(self) -> Cost: ...


@dataclass(frozen=True)
class NormSpec:
    kind: NormKind
    width: int
    eps: float


@dataclass(frozen=True)
class AttentionSpec:
    """`encoder_width` makes it cross-attention. A query sees keys nearer than `window`; 0 is no limit.

    The norms of queries and keys act on each head, or with `norms_span_heads` on all heads at once. `clip`
    then bounds queries, keys and values. Scores are multiplied by `scale`, by default 1 / sqrt(head_dim), and
    then become softcap x tanh(score / softcap).
    """

    width: int
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool
    output_bias: bool
    query_norm: NormSpec | None
    key_norm: NormSpec | None
    causal: bool
    window: int
    encoder_width: int | None = None
    rope: RopeConfig | None = field(default=None, hash=False)
    norms_span_heads: bool = False
    clip: float | None = None
    scale: float | None = None
    softcap: float | None = None

    def modules(self) -> dict[str, ModuleSpec]:
        key_value = ModuleSpec("linear", "colwise", reads_encoder=self.encoder_width is not None)
        norms = {"query_norm": self.query_norm, "key_norm": self.key_norm}
        norm = ModuleSpec("norm", "colwise" if self.norms_span_heads else "partial_grad")
        return {
            "linear_query": ModuleSpec("linear", "colwise"),
            "linear_keys": key_value,
            "linear_values": key_value,
            "final_linear": ModuleSpec("linear", "rowwise"),
            **{name: norm for name, spec in norms.items() if spec},
        }

    def quant_sites(self, path: str, norm: str | None) -> list[Site]:
        query, key, value = (f"{path}.linear_{each}" for each in ("query", "keys", "values"))
        # Scaled values would be clipped elsewhere.
        output = Site(
            (f"{path}.final_linear",), None if self.clip else value, per_kv_head=True, is_output=True
        )
        if self.encoder_width is None:
            return [Site((query, key, value), norm), output]
        return [Site((query,), norm), Site((key, value), None), output]

    def cost(self) -> Cost:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return Cost(2 * queries * self.width + 2 * keys * (self.encoder_width or self.width), 2 * queries)


@dataclass(frozen=True)
class MLPSpec:
    """`gate_up_proj` is the first matrix of a plain layer, and the gate alone of a gated one."""

    width: int
    inner_width: int
    activation: str
    gated: bool
    bias: bool

    @property
    def _first(self) -> tuple[str, ...]:
        return ("gate_up_proj", "up_proj") if self.gated else ("gate_up_proj",)

    def modules(self) -> dict[str, ModuleSpec]:
        first = dict.fromkeys(self._first, ModuleSpec("linear", "colwise"))
        return first | {"down_proj": ModuleSpec("linear", "rowwise")}

    def quant_sites(self, path: str, norm: str | None) -> list[Site]:
        first = tuple(f"{path}.{each}" for each in self._first)
        # A scale passes through the ungated half. Of the activations, only ReLU lets one through.
        feeder = first[-1] if self.gated or self.activation == "relu" else None
        return [Site(first, norm), Site((f"{path}.down_proj",), feeder, is_output=True)]

    def cost(self) -> Cost:
        return Cost((len(self._first) + 1) * self.width * self.inner_width)


@dataclass(frozen=True)
class MoESpec:
    """A mixture of experts: a router sends each token to the `top_k` likeliest of `experts` layers.

    Their outputs are weighted by the router's probabilities, which `renormalizes` makes sum to 1.
    """

    expert: MLPSpec
    experts: int
    top_k: int
    renormalizes: bool

    def modules(self) -> dict[str, ModuleSpec]:
        of_expert = self.expert.modules()
        return {"router": ModuleSpec("router", "replicated")} | {
            f"experts.{number}.{name}": module
            for number in range(self.experts)
            for name, module in of_expert.items()
        }

    def quant_sites(self, path: str, norm: str | None) -> list[Site]:
        # The router and the other experts read the norm's output too, so no expert may rescale it.
        paths = (f"{path}.experts.{number}" for number in range(self.experts))
        return [replace(site, expert=each) for each in paths for site in self.expert.quant_sites(each, None)]

    def cost(self) -> Cost:
        return Cost(self.top_k * self.expert.cost().per_token + self.experts * self.expert.width)


@dataclass(frozen=True)
class BlockSpec:
    """Self-attention, optional cross-attention and a feed-forward layer, each with norms of its own.

    A sublayer's output is multiplied by `residual_scale`. With `is_parallel`, all read the block's input.
    """

    attention: AttentionSpec
    cross_attention: AttentionSpec | None
    ffn: MLPSpec | MoESpec
    norm: NormSpec
    norm_position: NormPosition = "pre"
    is_parallel: bool = False
    residual_scale: float = 1.0

    @property
    def layers(self) -> dict[str, LayerSpec]:
        """By their paths in the block."""
        layers: dict[str, LayerSpec | None] = {
            "self_attn": self.attention,
            "context_attn": self.cross_attention,
            "mlp": self.ffn,
        }
        return {path: layer for path, layer in layers.items() if layer}

    def norms(self, path: str) -> tuple[str | None, str | None, str | None]:
        """The paths of a sublayer's norms: on its input, on its output, and on the residual sum."""
        position = self.norm_position
        return (
            f"{path}_norm" if position in ("pre", "sandwich") else None,
            f"{path}_output_norm" if position in ("output", "sandwich") else None,
            f"{path}_norm" if position == "post" else None,
        )

    def stream_reader(self, site: Site) -> str | None:
        """The module that reads the residual stream to which the site's output is added as it is, if any."""
        path = site.layers[0].partition(".")[0]
        # The sublayers of a parallel block read one stream, so only the last one answers for it.
        if site.expert or not site.is_output or (self.is_parallel and path != "mlp"):
            return None
        return {"pre": self.norms(path)[0], "post": path}.get(self.norm_position)

    def modules(self) -> dict[str, ModuleSpec]:
        modules: dict[str, ModuleSpec] = {}
        norm = ModuleSpec("norm", "replicated")
        for path, layer in self.layers.items():
            before, *after = self.norms(path)
            modules |= {before: norm} if before else {}
            modules |= {f"{path}.{name}": module for name, module in layer.modules().items()}
            modules |= {each: norm for each in after if each}
        return modules

    def quant_sites(self, block: str) -> list[Site]:
        """`block` is its path in the model."""
        sites = (
            site
            for path, layer in self.layers.items()
            for site in layer.quant_sites(path, self.norms(path)[0])
        )
        return [replace(site, block=block) for site in sites]
