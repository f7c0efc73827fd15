"""The optimizer step and the weights' moving average, with state keyed by parameter name."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pkgutil import resolve_name

import torch
from torch import Tensor

from trainkit.config.sections.optimizer import OptimizerConfig
from trainkit.kernels.device import at_least_fp32
from trainkit.optim.factories import Groups, OptimizerFactory
from trainkit.optim.muon import MatrixWork, Muon

COMPENSATION = "compensation"
_IN_A_BLOCK = re.compile(r"(^|\.)layers\.\d+\.|^hf\..*\.\d+\.")
_resolve_name = cache(resolve_name)


class WeightAverage:
    """An fp32 exponential moving average (EMA) of the weights. A decay of 0 turns it off."""

    def __init__(self, parameters: Mapping[str, Tensor], decay: float, every: int) -> None:
        self._parameters = parameters if decay else {}
        self.decay = decay
        self._every = every
        self.tensors = {
            name: each.detach().to(torch.float32, copy=True) for name, each in self._parameters.items()
        }

    def restart(self) -> None:
        for name, parameter in self._parameters.items():
            self.tensors[name].copy_(parameter.detach())

    def update(self, step: int) -> None:
        if step % self._every == 0:
            # Early on the newest weights count for more, so that the initialization soon fades.
            rate = max(self.decay, 9 / (step + 10))
            for name, parameter in self._parameters.items():
                self.tensors[name].lerp_(parameter.detach().float(), rate)


@torch.no_grad()
def l2_norms(tensors: Sequence[Tensor]) -> list[float]:
    """The L2 norm of each tensor, accumulated in at least fp32, with one device sync."""
    if not tensors:
        return []
    each_norm = list(map(_cpu_norm, tensors)) if tensors[0].is_cpu else _foreach_norms(tensors)
    return torch.stack(each_norm).tolist()


def _cpu_norm(values: Tensor) -> Tensor:
    """Row by row, since one running fp32 sum over millions of squares comes out too low."""
    of_rows = torch.linalg.vector_norm(values, dim=-1, dtype=at_least_fp32(values.dtype))
    return torch.linalg.vector_norm(of_rows)


def _foreach_norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """An accelerator sums as a tree, and takes many tensors of one dtype in one kernel."""
    found = {}
    for dtype in dict.fromkeys(each.dtype for each in tensors):
        alike = [each for each in tensors if each.dtype == dtype]
        found[dtype] = iter(torch._foreach_norm(alike, 2, at_least_fp32(dtype)))
    return [next(found[each.dtype]) for each in tensors]


def factory_for(name: str, dimensions: int, config: OptimizerConfig) -> type[OptimizerFactory]:
    kind, special = config.optimizer_kind, None
    if name.endswith(("embeddings.weight", "embeddings.rows")):
        special = kind.for_embeddings
    # A router is an output layer, like the LM head: its rows are classes, and not hidden units.
    elif dimensions == 2 and _IN_A_BLOCK.search(name) and ".mlp.router." not in name:
        special = kind.for_block_matrices
    return _resolve_name(f"trainkit.optim.{(special or kind.factory).replace('.', ':')}")


def state_bytes(config: OptimizerConfig, shape: Sequence[int], itemsize: int, name: str = "") -> int:
    """The optimizer's bytes for a parameter of that shape and name, with `itemsize` bytes per element."""
    compensation = 2 * math.prod(shape) if itemsize < 4 else 0
    meta_tensors = factory_for(name, len(shape), config).meta_tensors(shape)
    return compensation + sum(each.nbytes for each in meta_tensors.values())


class Optimizer:
    """Updates parameters from their gradients.

    A 16-bit weight is too coarse for most updates. It is upcast to fp32 for the update, a few tensors at a
    time, and the rounding error of the result is kept and added to the next (Kahan summation).
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        config: OptimizerConfig,
        lora_plus_ratio: float = 1.0,
        work: MatrixWork | None = None,
    ) -> None:
        self._parameters = parameters
        self._compensations = {
            name: torch.zeros_like(each, dtype=torch.bfloat16)
            for name, each in parameters.items()
            if each.itemsize < 4
        }
        # What torch's optimizer sees: the parameter itself, or an fp32 copy that is filled for the update.
        self._stepped = {
            name: each.new_empty(0, dtype=torch.float32) if name in self._compensations else each
            for name, each in parameters.items()
        }
        self._moments: dict[str, Tensor] = {}
        self._factory_of: dict[str, OptimizerFactory] = {}
        kinds = {name: factory_for(name, each.ndim, config) for name, each in parameters.items()}
        for kind in dict.fromkeys(kinds.values()):
            names = [name for name in parameters if kinds[name] is kind]
            groups = self._groups(names, config.weight_decay, lora_plus_ratio)
            factory = kind(groups, config, parameters[names[0]].device)
            if work and isinstance(factory, Muon):
                factory.work = work
            self._factory_of |= dict.fromkeys(names, factory)
        self._factories = list(dict.fromkeys(self._factory_of.values()))

    def _groups(self, names: Sequence[str], weight_decay: float, lora_plus_ratio: float) -> Groups:
        members: dict[tuple[bool, float], list[tuple[str, Tensor]]] = {}
        for name in names:
            # Norm gains and biases, the only vectors, get no weight decay.
            kind = self._parameters[name].ndim > 1, lora_plus_ratio if name.endswith(".lora_B") else 1.0
            members.setdefault(kind, []).append((name, self._stepped[name]))
        return [
            {"params": params, "weight_decay": weight_decay if decays else 0.0, "rate_factor": factor}
            for (decays, factor), params in members.items()
        ]

    def gradient_norm(self, counts: Callable[[str], bool] = lambda _: True) -> float:
        """The L2 norm of the gradients that `counts` selects, tied ones once. Syncs with the device."""
        gradients = (each.grad for name, each in self._parameters.items() if counts(name))
        return math.hypot(*l2_norms([each for each in gradients if each is not None]))

    def step(self, learning_rate: float, gradient_scale: float = 1.0) -> None:
        self._start()
        for group in (group for factory in self._factories for group in factory.optimizer.param_groups):
            group["lr"] = learning_rate * group["rate_factor"]
        if self._compensations:
            for factory in self._factories:
                sizes = {
                    name: each.numel()
                    for name, each in self._parameters.items()
                    if self._factory_of[name] is factory and each.grad is not None
                }
                for names in factory.rounds(sizes):
                    self._step_in_fp32(factory, names, gradient_scale)
            return
        gradients = [each.grad for each in self._parameters.values() if each.grad is not None]
        if gradients and gradient_scale != 1:
            torch._foreach_mul_(gradients, gradient_scale)
        for factory in self._factories:
            factory.step()

    @torch.no_grad()
    def _step_in_fp32(self, factory: OptimizerFactory, names: Sequence[str], gradient_scale: float) -> None:
        """Takes 8 bytes per element. Only copies mix dtypes: other foreach ops would take the slow path."""
        weights = [self._parameters[name] for name in names]
        compensations = [self._compensations[name] for name in names]
        wide, scratch = ([torch.empty_like(each, dtype=torch.float32) for each in weights] for _ in range(2))
        torch._foreach_copy_(wide, weights)
        torch._foreach_copy_(scratch, compensations)
        torch._foreach_add_(wide, scratch)
        torch._foreach_copy_(scratch, [each.grad for each in weights if each.grad is not None])
        if gradient_scale != 1:
            torch._foreach_mul_(scratch, gradient_scale)
        for name, values, gradient in zip(names, wide, scratch, strict=True):
            self._stepped[name].data = values
            self._stepped[name].grad = gradient
        factory.step()
        wide = [self._stepped[name].data for name in names]  # bitsandbytes may have moved them.
        torch._foreach_copy_(weights, wide)
        torch._foreach_copy_(scratch, weights)
        torch._foreach_sub_(wide, scratch)
        torch._foreach_copy_(compensations, wide)
        for stepped in (self._stepped[name] for name in names):
            stepped.grad, stepped.data = None, stepped.new_empty(0)

    def state(self) -> dict[str, Tensor]:
        """Live tensors, under `<parameter name>.<kind of state>`. Filling them in restores the optimizer."""
        self._start()
        return {f"{name}.{COMPENSATION}": each for name, each in self._compensations.items()} | self._moments

    def _start(self) -> None:
        """Allocate the state as late as possible, so that the first step's activations are freed by then."""
        if not self._moments:
            self._moments = {
                f"{name}.{key}": each
                for name, parameter in self._parameters.items()
                for key, each in self._factory_of[name].start(self._stepped[name], parameter.shape).items()
            }
