"""Cross-entropy that owns the output projection and works in chunks, so that full logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.adapters import LoraLinear
from trainkit.kernels.device import to_device
from trainkit.kernels.linear import add_weight_gradient, matmul_nt, weight_gradient
from trainkit.models.transformer import ModelInputs
from trainkit.records import IGNORED, Batch, Totals

# Logits in one chunk. On the CPU they should stay in cache; an accelerator wants few, large kernels.
CPU_CHUNK_LOGITS = 2**22
ACCELERATOR_CHUNK_LOGITS = 2**26
_LEAST_CHUNK_ROWS = 128


def chunk_rows(vocabulary_size: int, device: torch.device) -> int:
    budget = CPU_CHUNK_LOGITS if device.type == "cpu" else ACCELERATOR_CHUNK_LOGITS
    return max(_LEAST_CHUNK_ROWS, budget // vocabulary_size)


@dataclass(frozen=True)
class LossSums:
    """Scalars summed over a micro-batch's supervised tokens. Only `loss` has a gradient."""

    loss: Tensor
    nll: Tensor
    correct: Tensor
    tokens: int
    rows: int

    def totals(self) -> Totals:
        """Waits for the device."""
        return Totals(self.loss.item(), self.nll.item(), int(self.correct.item()), self.tokens, self.rows)


@dataclass(frozen=True)
class Softmax:
    """Scores chunks of logits that cover the whole vocabulary. Chunks are `finer` times the usual number.

    To guess `never_right`, the unknown token, is no right guess.
    """

    finer: int = 1
    never_right: int | None = field(default=None, kw_only=True)

    def chunk_rows(self, weight: Tensor) -> int:
        return chunk_rows(self.vocabulary_size(len(weight)), weight.device) // self.finer

    def vocabulary_size(self, columns: int) -> int:
        return columns

    def score(
        self, logits: Tensor, labels: Tensor, dtype: torch.dtype, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        """logits: [rows, columns]. Returns their probabilities, and the sums of `smoothed`."""
        logits, columns = logits.to(dtype), logits.shape[1]
        probabilities, best = logits.softmax(1), argmax_rows(logits)[:, None]
        # The likeliest token's probability cannot underflow, so all log-probabilities follow from its.
        highest, on_best = logits.gather(1, best)[:, 0], -probabilities.gather(1, best)[:, 0].log()
        nll = (highest - logits.gather(1, labels[:, None])[:, 0] + on_best).sum()
        on_all = (highest - logits.mean(1) + on_best).sum() * columns if smoothing else nll
        is_right = (
            best[:, 0] == labels
            if self.never_right is None
            else (best[:, 0] == labels) & (labels != self.never_right)
        )
        return probabilities, self.smoothed(nll, on_all, is_right.sum(), smoothing, columns)

    def smoothed(
        self, nll: Tensor, on_all: Tensor, correct: Tensor, smoothing: float, columns: int
    ) -> Tensor:
        """The loss, the plain log loss and the right guesses. `on_all` is the log loss of every token."""
        on_each_other = smoothing / (self.vocabulary_size(columns) - 1)
        loss = (1 - smoothing) * nll + on_each_other * (on_all - nll) if smoothing else nll
        return torch.stack([loss, nll, correct.to(nll.dtype)])

    def gradient(self, probabilities: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        """Predicted less wanted probabilities, as [rows, columns]. It reuses `probabilities`."""
        on_each_other = smoothing / (self.vocabulary_size(probabilities.shape[1]) - 1)
        if smoothing:
            probabilities -= on_each_other
        return self.lowered(probabilities, labels, 1 - smoothing - on_each_other)

    def own_columns(self, whole: Tensor, columns: int) -> Tensor:
        return whole

    def total_and_mean(self, logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's log-sum-exp, and its sum under `weights`. [rows, columns] -> [rows]"""
        return logits.logsumexp(1), (logits * weights).sum(1)

    def lowered(self, values: Tensor, labels: Tensor, amount: float) -> Tensor:
        """Subtracts `amount` at each row's label, in place."""
        return values.scatter_(1, labels[:, None], values.gather(1, labels[:, None]) - amount)


WHOLE_VOCABULARY: Softmax = Softmax()


@dataclass(frozen=True)
class TeacherKL:
    """Adds weight x temperature^2 x KL(q || p), where q is what `generator` makes of `states`.

    states: [supervised tokens, width]. `generator` covers the whole vocabulary, whatever the softmax does.
    """

    states: Tensor
    generator: Callable[[Tensor], Tensor]
    weight: float
    temperature: float

    def on(self, chunk: slice, logits: Tensor, softmax: Softmax) -> tuple[Tensor, Tensor]:
        """logits: [rows, columns]. Returns the summed term, and its gradient with respect to them."""
        log_wanted = (self.generator(self.states[chunk]) / self.temperature).log_softmax(1, logits.dtype)
        wanted, scaled = log_wanted.exp(), logits / self.temperature
        own = softmax.own_columns(wanted, logits.shape[1])
        total, mean = softmax.total_and_mean(scaled, own)
        divergence = ((wanted * log_wanted).sum(1) + (total - mean)).sum()
        factor = self.weight * self.temperature
        return factor * self.temperature * divergence, scaled.sub_(total[:, None]).exp_().sub_(own).mul_(
            factor
        )


def argmax_rows(scores: Tensor) -> Tensor:
    # numpy's argmax is vectorised, and several times as fast as torch's on the CPU.
    return torch.from_numpy(scores.numpy().argmax(1)) if scores.is_cpu else scores.argmax(1)


def cross_entropy(
    hidden: Tensor,
    generator: nn.Linear | LoraLinear,
    batch: Batch | ModelInputs,
    smoothing: float = 0.0,
    loss_weight: float = 1.0,
    softmax: Softmax = WHOLE_VOCABULARY,
    teacher_kl: TeacherKL | None = None,
) -> LossSums:
    """hidden: [target tokens, hidden]. `smoothing` is spread evenly over all tokens but the right one.

    `loss_weight` is what the caller will multiply the loss by. It changes no value, but fp16 gradients are
    computed at that scale, so that loss scaling keeps them in range.
    """
    supervised = np.flatnonzero(batch.labels != IGNORED)
    if len(supervised) < len(batch.labels):
        hidden = hidden.index_select(0, to_device(supervised, hidden.device))
    labels = to_device(batch.labels[supervised], hidden.device).long()
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    scale = loss_weight if dtype == torch.float16 else 1.0
    weight, low_rank = generator.weight, None
    if isinstance(generator, LoraLinear):
        weight = weight if isinstance(weight, Tensor) else weight.to(dtype)
        low_rank = generator.low_rank_term(hidden)
    with torch.autocast(kind, enabled=False):
        loss, nll, correct = _ChunkedCrossEntropy.apply(
            hidden,
            weight,
            generator.bias,
            *(low_rank or (None, None)),
            labels,
            softmax,
            teacher_kl,
            smoothing,
            dtype,
            scale,
            torch.is_grad_enabled(),
        )
    return LossSums(loss, nll, correct, len(supervised), batch.rows)


class _Projection:
    """inputs @ weight.T in chunks of rows, and the gradients of both, which are summed in at least fp32."""

    def __init__(
        self, inputs: Tensor, weight: Tensor, dtype: torch.dtype, for_inputs: bool, for_weight: bool
    ) -> None:
        self._wide = torch.promote_types(dtype, torch.float32)
        self._inputs, self._weight = inputs.to(dtype), weight.to(dtype)
        self._input_gradient = torch.empty_like(inputs, dtype=self._wide) if for_inputs else None
        self._for_weight = for_weight
        self._weight_sum: Tensor | None = None

    def logits(self, chunk: slice, bias: Tensor | None = None) -> Tensor:
        return matmul_nt(self._inputs[chunk], self._weight, bias)

    def add_gradients(self, chunk: slice, gradient: Tensor) -> None:
        if self._input_gradient is not None:
            self._input_gradient[chunk] = matmul_nt(gradient, self._weight.T)
        if self._weight_sum is not None:
            add_weight_gradient(self._weight_sum, gradient, self._inputs[chunk])
        elif self._for_weight:
            self._weight_sum = weight_gradient(gradient, self._inputs[chunk]).to(self._wide)

    def gradients(self) -> tuple[Tensor | None, Tensor | None]:
        if self._for_weight and self._weight_sum is None:
            return self._input_gradient, torch.zeros_like(self._weight, dtype=self._wide)
        return self._input_gradient, self._weight_sum


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Works out each chunk's gradients while its logits are at hand; the backward pass only scales them.

    The logits are hidden @ weight.T + bias, and with an adapter + low @ up.T.
    """

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        low: Tensor | None,
        up: Tensor | None,
        labels: Tensor,
        softmax: Softmax,
        teacher_kl: TeacherKL | None,
        smoothing: float,
        dtype: torch.dtype,
        scale: float,
        with_gradients: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        wide = torch.promote_types(dtype, torch.float32)
        for_hidden, for_weight, for_bias, for_low, for_up = needs = [
            with_gradients and need for need in context.needs_input_grad[:5]
        ]
        main = _Projection(hidden, weight, dtype, for_hidden, for_weight)
        added = None if low is None or up is None else _Projection(low, up, dtype, for_low, for_up)
        bias_sum = weight.new_zeros(len(weight), dtype=wide) if for_bias else None
        bias = None if bias is None else bias.to(dtype)
        sums = hidden.new_zeros(3, dtype=wide)
        rows = softmax.chunk_rows(weight)
        for chunk in (slice(start, start + rows) for start in range(0, len(hidden), rows)):
            logits = main.logits(chunk, bias)
            if added:
                logits += added.logits(chunk)
            pulled = teacher_kl.on(chunk, logits.to(wide), softmax) if teacher_kl else None
            probabilities, chunk_sums = softmax.score(logits, labels[chunk], wide, smoothing)
            del logits
            sums += chunk_sums
            if pulled:
                sums[0] += pulled[0]
            if not any(needs):
                continue
            gradient = softmax.gradient(probabilities, labels[chunk], smoothing)
            if pulled:
                gradient += pulled[1]
            if scale != 1:
                gradient *= scale
            if bias_sum is not None:
                bias_sum += gradient.sum(0)
            gradient = gradient.to(dtype)
            for projection in filter(None, (main, added)):
                projection.add_gradients(chunk, gradient)
            del probabilities, gradient  # They would lie beside the next chunk's.
        context.save_for_backward(
            *main.gradients(), bias_sum, *(added.gradients() if added else (None, None))
        )
        context.scale = scale
        loss, nll, correct = (each.clone() for each in sums)
        context.mark_non_differentiable(nll, correct)
        return loss, nll, correct

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        scale = output_gradients[0] / context.scale
        gradients = (None if each is None else each.contiguous() * scale for each in context.saved_tensors)
        return *gradients, None, None, None, None, None, None, None
