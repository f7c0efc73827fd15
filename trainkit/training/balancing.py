"""The loss that spreads tokens evenly over the experts, in a form that no layout changes.

A layer's loss is E x the sum over its E experts of f x P. P is an expert's mean probability over the step's
tokens, and f the share of tokens that chose it, so an even load gives top_k. The layers' losses are averaged.

f has no gradient, and is known only once all ranks have run the step. The gradient therefore takes f from the
step before, which makes the loss a plain sum over tokens.
"""

from dataclasses import dataclass

import numpy as np
import torch

from trainkit.comm import Comm
from trainkit.kernels.device import to_device
from trainkit.models.base import Model
from trainkit.models.moe import Balance, MoE
from trainkit.records import Step
from trainkit.specs.block import MoESpec
from trainkit.training.progress import ExpertUse


@dataclass
class LoadBalancer:
    """All ranks call it. `layers` are those of the full model, by their blocks' paths.

    is_copy: whether another tensor-parallel rank routes the same tokens, and counts them.
    use: that of the last step that made an update.
    """

    model: Model
    layers: dict[str, MoESpec]
    coefficient: float
    is_copy: bool
    comm: Comm
    use: ExpertUse

    def __post_init__(self) -> None:
        self._latest = self.use
        modules = self.model.named_modules()
        self._local = {path.removesuffix(".mlp"): each for path, each in modules if isinstance(each, MoE)}

    def begin(self, step: Step, weight: float) -> None:
        """Has the step's backward passes add the gradient of `weight` x the coefficient x the loss."""
        tokens = self._tokens(step)
        for path, layer in self._local.items():
            slope = None
            if self.coefficient and (loads := self.use.loads.get(path)):
                shares = np.array(loads) / sum(loads)
                # A constant changes no gradient of a softmax, and would only add rounding.
                excess = layer.spec.top_k * (len(shares) * shares - 1)
                factor = weight * self.coefficient / (len(self.layers) * tokens[path.partition(".")[0]])
                slope = to_device((factor * excess).astype(np.float32), self.model.device)
            layer.balance = Balance(slope)

    def restart(self) -> None:
        """Forgets the passes so far, for a step that is computed again."""
        for layer in self._local.values():
            assert layer.balance
            layer.balance.sums.clear()

    def end(self) -> None:
        """Sums what the routers did on all ranks."""
        sums = {path: np.zeros((2, spec.experts)) for path, spec in self.layers.items()}
        for path, layer in self._local.items():
            assert layer.balance
            if layer.balance.sums and not self.is_copy:
                sums[path] = torch.stack(list(layer.balance.sums.values())).cpu().double().sum(0).numpy()
            layer.balance = None
        totals = np.array(self.comm.sum(*np.hstack(list(sums.values())).ravel().tolist())).reshape(2, -1)
        ends = np.cumsum([each.experts for each in self.layers.values()])[:-1]
        loads, losses = {}, []
        for (path, spec), (rows, chances) in zip(self.layers.items(), np.hsplit(totals, ends), strict=True):
            loads[path] = [round(each) for each in rows]
            losses.append(spec.experts * (rows @ chances) / (rows.sum() / spec.top_k) ** 2)
        self._latest = ExpertUse(loads, float(np.mean(losses)))

    def accept(self) -> None:
        """The step has made its update. One that overflowed may have routed at random."""
        self.use = self._latest

    def _tokens(self, step: Step) -> dict[str, int]:
        """Each stack's tokens in the whole step. Ranks that share a micro-batch give it the same index."""
        local = {
            index: (0 if batch.source is None else len(batch.source), len(batch.inputs))
            for index, batch in zip(step.indices, step.batches, strict=True)
            if batch.rows
        }
        sizes = {index: each for share in self.comm.gather(local) for index, each in share.items()}
        return dict(zip(("encoder", "decoder"), map(sum, zip(*sizes.values(), strict=True)), strict=True))
