"""Rearranges a model of transformers, so that adapters, the fused loss and checkpoints can work on it.

The token embeddings and the head move out of it, and leave stand-ins behind that call them. Linear layers
become ours, stored buffers become parameters, and vision and audio towers go. No result changes.
"""

import dis
import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainkit.errors import UserError
from trainkit.kernels.linear import Linear
from trainkit.models.hf import library
from trainkit.specs.backend import PREFIX
from trainkit.specs.modules import GENERATOR

SOURCE, TARGET = "encoder.embeddings", "decoder.embeddings"
_AS_FLOAT = "_as_float"
_METADATA = ("dtype", "device", "shape", "size")


@dataclass(frozen=True)
class Origin:
    """A parameter in transformers: its names, of which the saved one is first, and its form there."""

    names: tuple[str, ...]
    transposed: bool = False
    integer_dtype: torch.dtype | None = None
    is_scalar: bool = False

    def to_ours(self, tensor: Tensor) -> Tensor:
        return tensor.T if self.transposed else tensor.reshape(1) if self.is_scalar else tensor

    def to_theirs(self, tensor: Tensor) -> Tensor:
        return tensor.T if self.transposed else tensor.reshape(()) if self.is_scalar else tensor


def token_layers(hf: Any) -> dict[str, str]:
    """The paths in `hf` of the token embeddings and the head, by ours."""
    paths = {module: path for path, module in hf.named_modules()}
    stacks = {TARGET: hf}
    if hf.config.is_encoder_decoder:
        stacks = {SOURCE: hf.get_encoder(), TARGET: hf.get_decoder()}
    found = {name: _input_embeddings(each) for name, each in stacks.items()}
    found[GENERATOR] = hf.get_output_embeddings() or getattr(hf, "lm_head", None)
    for name, module in found.items():
        if not (_is_affine(module) if name == GENERATOR else isinstance(module, nn.Embedding)):
            what = (
                "head is not one linear layer"
                if name == GENERATOR
                else "tokens are not embedded by one table"
            )
            raise UserError(f"trainkit cannot run this {hf.config.model_type} model: its {what}")
    return {name: paths[module] for name, module in found.items()}


def _input_embeddings(stack: Any) -> Any:
    try:
        return stack.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return getattr(stack, "embed_tokens", None)


def _is_affine(module: Any) -> bool:
    """Whether it computes what `nn.Linear` does. A subclass may be a router, or scale its output."""
    if not isinstance(module, nn.Linear) or type(module).forward is nn.Linear.forward:
        return isinstance(module, nn.Linear)
    input, weight = torch.arange(3.0 * module.in_features).sin().view(3, -1).split([2, 1])
    tensors = {"weight": weight} | ({} if module.bias is None else {"bias": torch.ones(1)})
    try:
        output = torch.func.functional_call(module, tensors, (input,))
        return torch.allclose(output, functional.linear(input, weight, tensors.get("bias")), atol=1e-4)
    except Exception:  # Whatever else it takes or returns.
        return False


class Wiring:
    """Rearranges `hf` into `root`. All paths and names that it reports are those in `root`."""

    def __init__(self, root: nn.Module, hf: Any, *, shares_embeddings: bool, shares_head: bool) -> None:
        self._root, self._hf = root, hf
        self.hf_paths = token_layers(hf)
        self._origins = self._stored_tensors()
        constants = self._drop_towers() | {each for each in hf.parameters() if not each.requires_grad}
        self._move_token_layers(shares_embeddings, shares_head)
        root.add_module(PREFIX.rstrip("."), hf)
        self.transposed: list[str] = []
        self.linears, self.inspected = self._replace_linears(constants)
        root.requires_grad_(True)
        self.origins = {name: self._origins[each] for name, each in root.named_parameters()}
        self.constants = frozenset(name for name, each in root.named_parameters() if each in constants)

    def _drop_towers(self) -> set[Tensor]:
        """Returns what is left of a wrapper beside its text model, such as a projector for images."""
        hf, ours = self._hf, list(self.hf_paths.values())
        text = {id(each) for each in library.text_configs(hf.config)}
        submodels = {path: each for path, each in hf.named_modules() if path and library.is_submodel(each)}
        holders = [path for path in submodels if any(_is_within(each, path) for each in ours)]
        if not any(hasattr(each, "text_config") for each in library.text_configs(hf.config)):
            return set()
        towers: list[str] = []
        for path, each in submodels.items():
            is_tower = id(each.config) not in text and path not in holders
            if is_tower and not any(_is_within(path, tower) for tower in towers):
                towers.append(path)
                hf.set_submodule(path, _NoTower(self._root))
        trunks = [max((path for path in holders if _is_within(each, path)), default=each) for each in ours]
        inside = {each for path in trunks for each in hf.get_submodule(path).parameters()}
        return set(hf.parameters()) - inside

    def _stored_tensors(self) -> dict[Tensor, Origin]:
        """Makes each stored buffer a parameter, which checkpoints then hold. Those are all floats."""
        hf, origins = self._hf, dict[Tensor, Origin]()
        tensors = hf.state_dict(keep_vars=True)
        for name in sorted(tensors, key=lambda name: name in hf.all_tied_weights_keys):
            each, (path, _, attribute), dtype = tensors[name], name.rpartition("."), None
            is_scalar = not each.ndim  # ZeRO shards by rows, so it becomes a vector.
            if is_scalar or not (isinstance(each, nn.Parameter) and each.is_floating_point()):
                delattr(owner := hf.get_submodule(path), attribute)
                if not each.is_floating_point():
                    dtype = each.dtype
                    owner.register_forward_pre_hook(partial(_restore_integers, attribute, dtype))
                each = nn.Parameter(torch.empty(each.shape or 1, device="meta"), each.requires_grad)
                owner.register_parameter(attribute + _AS_FLOAT * bool(dtype), each)
            origins[each] = Origin((*origins.get(each, Origin(())).names, name), False, dtype, is_scalar)
        return origins

    def _move_token_layers(self, shares_embeddings: bool, shares_head: bool) -> None:
        hf, root = self._hf, self._root
        layers = {name: hf.get_submodule(path) for name, path in self.hf_paths.items()}
        weights = self._tied_as_asked(layers, shares_embeddings, shares_head)
        tables = {name: layer for name, layer in layers.items() if name != GENERATOR}
        for name, layer in tables.items():
            root.add_module(name.partition(".")[0], stack := nn.Module())
            rows, width = layer.weight.shape
            stack.embeddings = nn.Embedding(rows, width, layer.padding_idx, _weight=weights[name])
            stack.embeddings.weight = weights[name]
        root.add_module(GENERATOR, _our_linear(weights[GENERATOR], layers[GENERATOR].bias))
        owners = {layer.weight: name for name, layer in reversed(tables.items())}
        for path, module in list(hf.named_modules(remove_duplicate=False)):
            if module is layers[GENERATOR]:
                hf.set_submodule(path, HeadStandIn(_Link(root, GENERATOR)))
            elif isinstance(module, nn.Embedding) and module.weight in owners:
                name = next((name for name, each in tables.items() if each is module), owners[module.weight])
                hf.set_submodule(path, _embedding_stand_in(module, _Link(root, name)))

    def _tied_as_asked(
        self, layers: dict[str, Any], shares_embeddings: bool, shares_head: bool
    ) -> dict[str, Any]:
        """Splits off the weights that the config ties, but the stored model or an adapter does not."""
        weights = {name: layer.weight for name, layer in layers.items()}
        parts = [[GENERATOR]] if not shares_head else []
        parts += [[TARGET, *[GENERATOR] * shares_head]] if SOURCE in layers and not shares_embeddings else []
        for part in parts:
            old = weights[part[0]]
            if any(each is old for name, each in weights.items() if name not in part):
                names = tuple(f"{self.hf_paths[name]}.weight" for name in part)
                weights |= dict.fromkeys(part, new := nn.Parameter(torch.empty_like(old)))
                self._origins[new] = Origin(names)
                self._origins[old] = Origin(
                    tuple(each for each in self._origins[old].names if each not in names)
                )
        return weights

    def _replace_linears(self, constants: set[Tensor]) -> tuple[list[str], set[str]]:
        """Returns those that an adapter can replace, and those of them whose dtype the model looks at."""
        uses = Counter(each for _, each in self._root.named_parameters(remove_duplicate=False))
        linears, inspected = [], set()
        for path, module in list(self._hf.named_modules()):
            if not (library.is_conv1d(module) or _is_affine(module)):
                continue
            reads = set(_reads_of_weight(self._hf, path))
            if uses[module.weight] > 1 or module.weight in constants or reads - set(_METADATA):
                continue
            weight = module.weight
            if library.is_conv1d(module):
                weight = nn.Parameter(weight.new_empty(weight.shape[::-1]))
                self._origins[weight] = replace(self._origins[module.weight], transposed=True)
                self.transposed.append(PREFIX + path)
            self._hf.set_submodule(path, _our_linear(weight, module.bias))
            linears.append(PREFIX + path)
            inspected |= {PREFIX + path} if reads else set()
        return linears, inspected


def _is_within(path: str, outer: str) -> bool:
    return f"{path}.".startswith(f"{outer}.")


def _restore_integers(attribute: str, dtype: torch.dtype, module: nn.Module, _: Any) -> None:
    setattr(module, attribute, getattr(module, attribute + _AS_FLOAT).detach().to(dtype))


def _our_linear(weight: Any, bias: Any) -> Linear:
    layer = Linear.__new__(Linear)  # Its constructor would make weights of its own.
    nn.Module.__init__(layer)
    layer.out_features, layer.in_features = weight.shape
    layer.weight = weight
    layer.register_parameter("bias", bias)
    return layer


def _reads_of_weight(hf: nn.Module, path: str) -> Iterator[str]:
    """What the modules above a layer take from its `weight`: an attribute, or "" for the tensor itself.

    One that multiplies by the weight itself, as a fused kernel does, would go around an adapter. Which
    branch runs depends on the device, so this reads the code.
    """
    parts = path.split(".")
    for depth in range(len(parts)):
        chain = (*parts[depth:], "weight")
        above: Any = type(hf.get_submodule(".".join(parts[:depth])))
        for found in _attribute_chains(above):
            if found[: len(chain)] == chain:
                yield "".join(found[len(chain) :][:1])


@cache
def _attribute_chains(kind: Any) -> list[tuple[str, ...]]:
    """Each `x.a.weight.b` in the class's methods, as (a, weight, b), apart from those that set a model up."""
    chains: list[tuple[str, ...]] = []
    for name, member in vars(kind).items():
        if callable(member) and inspect.isfunction(function := inspect.unwrap(member)) and "init" not in name:
            chains += _chains_in(function) if "weight" in function.__code__.co_names else []
    inherited = (each for each in kind.__bases__ if each.__module__.startswith("transformers.models."))
    return chains + [chain for each in inherited for chain in _attribute_chains(each)]


def _chains_in(function: Callable[..., Any]) -> Iterator[tuple[str, ...]]:
    chain: tuple[str, ...] = ()
    before: list[Any] = []
    for each in dis.get_instructions(function):
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain += (each.argval,)
        elif each.opname != "EXTENDED_ARG":
            # T5 asks whether a weight is a tensor before it takes its dtype.
            if "weight" in chain and before[-2:-1] != ["isinstance"]:
                yield chain
            chain, before = (), [*before[-1:], each.argval]


class _Link:
    """Finds one of the root's layers at each use, since an adapter may replace it."""

    def __init__(self, root: nn.Module, path: str) -> None:
        self._root, self._path = weakref.proxy(root), path

    @property
    def layer(self) -> Any:
        return self._root.get_submodule(self._path)

    @property
    def weight(self) -> Tensor:
        """Models look at its dtype. Under an adapter its values are not the layer's, so they read as NaN."""
        layer = self.layer
        if isinstance(layer, nn.Linear | nn.Embedding):
            return layer.weight
        nothing = torch.empty(0, dtype=torch.long, device=self._root.device)
        return (
            self._root.get_submodule(TARGET)(nothing).new_full((1, 1), torch.nan).expand(layer.weight.shape)
        )


class _NoTower(nn.Module):
    """Some wrappers ask for a tower's device, even for text."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self._link = _Link(root, TARGET)

    device = property(lambda self: self._link.layer.weight.device)


class HeadStandIn(nn.Module):
    """While `intercept` is set, that gets the head's input and the head, and gives the output."""

    def __init__(self, link: _Link) -> None:
        super().__init__()
        self.link = link
        self.intercept: Callable[[Tensor, nn.Module], Tensor] | None = None

    weight = property(lambda self: self.link.weight)
    bias = property(lambda self: self.link.layer.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.intercept(hidden, self.link.layer) if self.intercept else self.link.layer(hidden)


class _Lookup(nn.Embedding):
    link: _Link
    weight = property(lambda self: self.link.weight)

    def forward(self, input: Tensor) -> Tensor:
        return self.link.layer(input)


def _embedding_stand_in(module: Any, link: _Link) -> nn.Module:
    """A subclass keeps its own `forward`, such as a scaling, and its `super()` then reaches our table."""
    kind: Any = type(module)
    stand_in: Any = object.__new__(_Lookup if kind is nn.Embedding else _with_lookup(kind))
    vars(stand_in).update(vars(module), link=link, _parameters=module._parameters.copy())
    del stand_in._parameters["weight"]
    return stand_in


@cache
def _with_lookup(kind: type) -> type:
    return type(kind.__name__, (kind, _Lookup), {})
