"""Updates a run's parameters and their moving average, with state that goes by parameter name."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pkgutil import resolve_name

import torch
from torch import Tensor

from trainkit.config.sections.optimizer import OptimizerConfig
from trainkit.optim.factories import Groups, OptimizerFactory
from trainkit.optim.muon import MatrixWork, Muon

# A running average of the weights.


class WeightAverage:
    """Starts at the current weights, and is kept in fp32. With a decay of 0 it is off, and holds nothing."""

    def __init__(self, parameters: Mapping[str, Tensor], decay: float, every: int) -> None:
        self._parameters = parameters if decay else {}
        self._decay = decay
        self._every = every
        self.tensors = {
            name: each.detach().to(torch.float32, copy=True) for name, each in self._parameters.items()
        }

    def restart(self) -> None:
        for name, parameter in self._parameters.items():
            self.tensors[name].copy_(parameter.detach())

    def update(self, step: int) -> None:
        if step % self._every == 0:
            # Early on the newest weights count for more, so that the random start soon fades.
            share = max(self._decay, 9 / (step + 10))
            for name, parameter in self._parameters.items():
                self.tensors[name].lerp_(parameter.detach().float(), share)


# The L2 norms of many tensors, for one wait for the device.


@torch.no_grad()
def l2_norms(tensors: Sequence[Tensor]) -> list[float]:
    """One for each tensor, summed in fp32 or wider."""
    if not tensors:
        return []
    each_norm = list(map(_row_by_row, tensors)) if tensors[0].is_cpu else _at_once(tensors)
    return torch.stack(each_norm).tolist()


def _row_by_row(values: Tensor) -> Tensor:
    """On the CPU, one running fp32 sum over millions of squares comes out too low."""
    return torch.linalg.vector_norm(torch.linalg.vector_norm(values, dim=-1, dtype=_wide(values.dtype)))


def _at_once(tensors: Sequence[Tensor]) -> list[Tensor]:
    """An accelerator sums as a tree, and takes many tensors in a kernel if they have one type."""
    found = {
        dtype: iter(torch._foreach_norm([each for each in tensors if each.dtype == dtype], 2, _wide(dtype)))
        for dtype in dict.fromkeys(each.dtype for each in tensors)
    }
    return [next(found[each.dtype]) for each in tensors]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


COMPENSATION = "compensation"

_IN_A_BLOCK = re.compile(r"(^|\.)layers\.\d+\.")


def factory_for(name: str, dimensions: int, config: OptimizerConfig) -> type[OptimizerFactory]:
    kind, special = config.optimizer_kind, None
    if name.endswith(("embeddings.weight", "embeddings.rows")):
        special = kind.for_embeddings
    elif dimensions == 2 and _IN_A_BLOCK.search(name):
        special = kind.for_block_matrices
    return _named_rule(special or kind.factory)


@cache
def _named_rule(path: str) -> type[OptimizerFactory]:
    return resolve_name(f"trainkit.optim.{path.replace('.', ':')}")


def state_bytes(config: OptimizerConfig, shape: Sequence[int], itemsize: int, name: str = "") -> int:
    """What is kept for a parameter of that shape and name, whose values take `itemsize` bytes each."""
    compensation = 2 * math.prod(shape) if itemsize < 4 else 0
    meta_tensors = factory_for(name, len(shape), config).meta_tensors(shape)
    return compensation + sum(each.nbytes for each in meta_tensors.values())


class Optimizer:
    """Updates parameters from their gradients.

    A 16-bit weight is too coarse for most updates. It is widened for the update, a few tensors at a time,
    and what rounding takes from the result is kept and added to the next (compensated summation).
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
        # What torch's optimizer sees: the parameter itself, or an fp32 stand-in that is filled for its turn.
        self._stepped = {
            name: each.new_empty(0, dtype=torch.float32) if name in self._compensations else each
            for name, each in parameters.items()
        }
        self._moments: dict[str, Tensor] = {}
        self._rule_of: dict[str, OptimizerFactory] = {}
        kinds = {name: factory_for(name, each.ndim, config) for name, each in parameters.items()}
        for kind in dict.fromkeys(kinds.values()):
            names = [name for name in parameters if kinds[name] is kind]
            groups = self._groups(names, config.weight_decay, lora_plus_ratio)
            self._rule_of |= dict.fromkeys(names, kind(groups, config, parameters[names[0]].device))
        self._rules = list(dict.fromkeys(self._rule_of.values()))
        for rule in self._rules:
            if work and isinstance(rule, Muon):
                rule.work = work

    def _groups(self, names: Sequence[str], weight_decay: float, lora_plus_ratio: float) -> Groups:
        members: dict[tuple[bool, float], list[tuple[str, Tensor]]] = {}
        for name in names:
            # Norm gains and biases, the only vectors, get no weight decay.
            kind = self._parameters[name].ndim > 1, lora_plus_ratio if name.endswith(".lora_B") else 1.0
            members.setdefault(kind, []).append((name, self._stepped[name]))
        return [
            {"params": own, "weight_decay": weight_decay if decays else 0.0, "rate_factor": factor}
            for (decays, factor), own in members.items()
        ]

    def gradient_norm(self, counts: Callable[[str], bool] = lambda _: True) -> float:
        """One L2 norm over the gradients that count. A tied tensor does so once. Waits for the device."""
        gradients = (each.grad for name, each in self._parameters.items() if counts(name))
        return math.hypot(*l2_norms([each for each in gradients if each is not None]))

    def step(self, learning_rate: float, gradient_scale: float = 1.0) -> None:
        self._start()
        for group in (group for rule in self._rules for group in rule.optimizer.param_groups):
            group["lr"] = learning_rate * group["rate_factor"]
        if self._compensations:
            for rule in self._rules:
                sizes = {
                    name: each.numel()
                    for name, each in self._parameters.items()
                    if self._rule_of[name] is rule and each.grad is not None
                }
                for names in rule.rounds(sizes):
                    self._step_widened(rule, names, gradient_scale)
            return
        gradients = [each.grad for each in self._parameters.values() if each.grad is not None]
        if gradients and gradient_scale != 1:
            torch._foreach_mul_(gradients, gradient_scale)
        for rule in self._rules:
            rule.step()

    @torch.no_grad()
    def _step_widened(self, rule: OptimizerFactory, names: Sequence[str], gradient_scale: float) -> None:
        """Takes 8 bytes for each value. Only copies mix types: other foreach kernels would go one by one."""
        weights = [self._parameters[name] for name in names]
        compensations = [self._compensations[name] for name in names]
        wide, spare = ([torch.empty_like(each, dtype=torch.float32) for each in weights] for _ in range(2))
        torch._foreach_copy_(wide, weights)
        torch._foreach_copy_(spare, compensations)
        torch._foreach_add_(wide, spare)
        torch._foreach_copy_(spare, [each.grad for each in weights if each.grad is not None])
        if gradient_scale != 1:
            torch._foreach_mul_(spare, gradient_scale)
        for name, values, gradient in zip(names, wide, spare, strict=True):
            self._stepped[name].data = values
            self._stepped[name].grad = gradient
        rule.step()
        wide = [self._stepped[name].data for name in names]  # bitsandbytes may have moved them.
        torch._foreach_copy_(weights, wide)
        torch._foreach_copy_(spare, weights)
        torch._foreach_sub_(wide, spare)
        torch._foreach_copy_(compensations, wide)
        for stepped in (self._stepped[name] for name in names):
            stepped.grad, stepped.data = None, stepped.new_empty(0)

    def state(self) -> dict[str, Tensor]:
        """Live tensors, under `<parameter name>.<kind of state>`. Filling them in restores the optimizer."""
        self._start()
        return {f"{name}.{COMPENSATION}": each for name, each in self._compensations.items()} | self._moments

    def _start(self) -> None:
        """As late as can be, so that the first step's activations do not lie beside the moments."""
        if not self._moments:
            self._moments = {
                f"{name}.{key}": each
                for name, parameter in self._parameters.items()
                for key, each in self._rule_of[name].start(self._stepped[name], parameter.shape).items()
            }
