"""Cross-entropy and log-probabilities, fused with the output layer in chunks: full logits never exist."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trainkit.kernels.device import at_least_fp32
from trainkit.kernels.linear import add_weight_gradient, matmul_nt, weight_gradient
from trainkit.resources import LARGEST_IN_HEAP_BYTES

# Logits in one chunk. On the CPU they should stay in cache; an accelerator wants few, large kernels.
CPU_CHUNK_LOGITS = 2**22
ACCELERATOR_CHUNK_LOGITS = 2**26
# Each chunk's product lays out the whole weight again, which fewer rows would not repay.
_MIN_CHUNK_ROWS = 256


def chunk_rows(vocabulary_size: int, device: torch.device) -> int:
    budget = CPU_CHUNK_LOGITS if device.type == "cpu" else ACCELERATOR_CHUNK_LOGITS
    return max(_MIN_CHUNK_ROWS, budget // vocabulary_size)


class Projection(NamedTuple):
    """logits = hidden @ weight.T + bias, and with LoRA + low @ up.T. The products are computed in `dtype`.

    With a `softcap`, the logits are then softcap x tanh(logits / softcap).
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    low: Tensor | None
    up: Tensor | None
    dtype: torch.dtype
    softcap: float | None = None


@dataclass(frozen=True)
class Softmax:
    """Scores chunks of logits that cover the full vocabulary. Tensor parallelism has a subclass for shards.

    There are `finer` times the usual number of chunks. Predicting `never_right`, the unknown token, is wrong.
    With `keeps_twins`, a chunk has an even number of rows.
    """

    is_sharded: ClassVar[bool] = False

    finer: int = 1
    never_right: int | None = field(default=None, kw_only=True)
    keeps_twins: bool = field(default=False, kw_only=True)

    def chunks(self, tokens: int, weight: Tensor) -> Iterator[slice]:
        rows = chunk_rows(self.vocabulary_size(len(weight)), weight.device) // self.finer
        rows += rows % 2 * self.keeps_twins
        return (slice(start, start + rows) for start in range(0, tokens, rows))

    def enter(self, hidden: Tensor) -> Tensor:
        """The output layer's input, [tokens, hidden], with any all-reduce that its gradient needs."""
        return hidden

    def vocabulary_size(self, columns: int) -> int:
        return columns

    def score(
        self, logits: Tensor, labels: Tensor, dtype: torch.dtype, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        """logits: [rows, columns], which it may overwrite. Returns probabilities, and `smoothed`'s sums."""
        logits, columns = logits.to(dtype), logits.shape[1]
        best = argmax_rows(logits)[:, None]
        highest, at_label = (logits.gather(1, each)[:, 0] for each in (best, labels[:, None]))
        mean = logits.mean(1) if smoothing else highest
        probabilities = torch.softmax(logits, 1, out=logits) if logits.is_cpu else logits.softmax(1)
        # The likeliest token's probability cannot underflow, so all log-probabilities follow from its.
        on_best = -probabilities.gather(1, best)[:, 0].log()
        nll = (highest - at_label + on_best).sum()
        on_all = (highest - mean + on_best).sum() * columns if smoothing else nll
        correct = self._correct(best[:, 0], labels)
        return probabilities, self.smoothed(nll, on_all, correct, smoothing, columns)

    def row_scores(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each row's log-sum-exp, its label's logit and its sum, all [rows], and the correct count.

        It may overwrite logits that record no gradient.
        """
        best, sums = argmax_rows(logits), logits.sum(1)
        highest, at_label = (logits.gather(1, each[:, None]) for each in (best, labels))
        if logits.requires_grad:
            totals = logits.logsumexp(1)
        else:
            totals = logits.sub_(highest).exp_().sum(1).log_().add_(highest[:, 0])
        return totals, at_label[:, 0], sums, self._correct(best, labels)

    def _correct(self, best: Tensor, labels: Tensor) -> Tensor:
        is_right = best == labels
        return (is_right if self.never_right is None else is_right & (labels != self.never_right)).sum()

    def smoothed(
        self, nll: Tensor, on_all: Tensor, correct: Tensor, smoothing: float, columns: int
    ) -> Tensor:
        """The loss, the plain log loss and the correct count. `on_all` is the log loss of every token."""
        on_each_other = smoothing / (self.vocabulary_size(columns) - 1)
        loss = (1 - smoothing) * nll + on_each_other * (on_all - nll) if smoothing else nll
        return torch.stack([loss, nll, correct.to(nll.dtype)])

    def gradient(self, probabilities: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        """Predicted minus target probabilities, as [rows, columns]. It reuses `probabilities`."""
        on_each_other = smoothing / (self.vocabulary_size(probabilities.shape[1]) - 1)
        if smoothing:
            probabilities -= on_each_other
        return self.subtract_at_labels(probabilities, labels, 1 - smoothing - on_each_other)

    def local_columns(self, full: Tensor, columns: int) -> Tensor:
        return full

    def total_and_mean(self, logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's log-sum-exp, and its sum under `weights`. [rows, columns] -> [rows]"""
        return logits.logsumexp(1), (logits * weights).sum(1)

    def subtract_at_labels(self, values: Tensor, labels: Tensor, amount: float) -> Tensor:
        """Subtracts `amount` at each row's label, in place."""
        return values.scatter_(1, labels[:, None], values.gather(1, labels[:, None]) - amount)


@dataclass(frozen=True)
class TeacherKL:
    """Makes the loss `label_weight` x cross-entropy + `weight` x the divergence of p from a teacher's q.

    The divergence is KL(q || p) at `beta` 0, KL(p || q) at 1, and between them beta KL(q || m) + (1 - beta)
    KL(p || m), where m = beta q + (1 - beta) p. Both models' logits are divided by `temperature`.

    states: [supervised tokens, width], from which `logits` gives the teacher's, for the full vocabulary.
    Under tensor parallelism, `beta` must be 0 and the vocabularies equally large.
    """

    states: Tensor
    logits: Callable[[Tensor], Tensor]
    weight: float
    temperature: float
    beta: float = 0.0
    label_weight: float = 1.0

    def on(self, chunk: slice, logits: Tensor, softmax: Softmax) -> tuple[Tensor, Tensor]:
        """logits: [rows, columns]. Returns the summed term, and its gradient with respect to them."""
        theirs, ours = self.logits(self.states[chunk]), logits
        if not softmax.is_sharded:
            # Models of one family pad their vocabularies to different sizes.
            theirs, ours = theirs[:, : logits.shape[1]], logits[:, : theirs.shape[1]]
        log_q, scaled = (theirs / self.temperature).log_softmax(1, logits.dtype), ours / self.temperature
        divergence, gradient = (
            self._mixed(log_q, scaled) if self.beta else _forward_kl(log_q, scaled, softmax)
        )
        gradient *= self.weight / self.temperature
        if padding := logits.shape[1] - ours.shape[1]:
            gradient = functional.pad(gradient, (0, padding))
        return self.weight * divergence, gradient

    def _mixed(self, log_q: Tensor, scaled: Tensor) -> tuple[Tensor, Tensor]:
        log_p, beta = scaled.log_softmax(1), self.beta
        log_m = log_q if beta == 1 else torch.logaddexp(log_q + math.log(beta), log_p + math.log1p(-beta))
        p, slopes = log_p.exp(), log_p.sub_(log_m).mul_(1 if beta == 1 else 1 - beta)
        of_p = (p * slopes).sum(1, keepdim=True)
        of_q = 0 if beta == 1 else beta * (log_q.exp() * (log_q - log_m)).sum()
        return of_p.sum() + of_q, slopes.sub_(of_p).mul_(p)


def _forward_kl(log_q: Tensor, scaled: Tensor, softmax: Softmax) -> tuple[Tensor, Tensor]:
    q = log_q.exp()
    local = softmax.local_columns(q, scaled.shape[1])
    total, mean = softmax.total_and_mean(scaled, local)
    return ((q * log_q).sum(1) + (total - mean)).sum(), scaled.sub_(total[:, None]).exp_().sub_(local)


@dataclass(frozen=True)
class TwinKL:
    """Adds `weight` x (KL(p || q) + KL(q || p)), where p and q are the softmax of rows 2i and 2i + 1.

    The normalizers cancel, so that is the sum of (p - q) x d, where d is the difference of their logits.
    """

    weight: float

    def differences(self, logits: Tensor, dtype: torch.dtype) -> Tensor:
        """[rows, columns] -> [rows / 2, columns]"""
        return logits[0::2].to(dtype, copy=True).sub_(logits[1::2])

    def add_gradient(self, probabilities: Tensor, differences: Tensor) -> Tensor:
        """Adds the term's gradient to `probabilities`, overwrites `differences`, and returns the term."""
        p, q, weight = probabilities[0::2], probabilities[1::2], self.weight
        under_p, under_q = (torch.linalg.vecdot(each, differences)[:, None] for each in (p, q))
        gap = p - q
        p.addcmul_(p, differences.sub_(under_p), value=weight).add_(gap, alpha=weight)
        q.addcmul_(q, differences.add_(under_p - under_q), value=-weight).sub_(gap, alpha=weight)
        return weight * (under_p - under_q).sum()


def argmax_rows(scores: Tensor) -> Tensor:
    # numpy's argmax is vectorised, and several times as fast as torch's on the CPU.
    return torch.from_numpy(scores.detach().numpy().argmax(1)) if scores.is_cpu else scores.argmax(1)


def chunked_cross_entropy(
    projection: Projection,
    labels: Tensor,
    softmax: Softmax,
    divergence: TeacherKL | TwinKL | None,
    smoothing: float,
    loss_weight: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """labels: [tokens]. Returns the summed loss, the summed log loss and the correct count."""
    scale, is_training = loss_weight if projection.dtype == torch.float16 else 1.0, torch.is_grad_enabled()
    if divergence:  # It holds several tensors of a chunk's size.
        softmax = replace(softmax, finer=2 * softmax.finer, keeps_twins=isinstance(divergence, TwinKL))
    with torch.autocast(labels.device.type, enabled=False):
        return _CrossEntropy.apply(*projection, labels, softmax, divergence, smoothing, scale, is_training)


def chunked_logprobs(projection: Projection, labels: Tensor, softmax: Softmax) -> tuple[Tensor, Tensor]:
    """labels: [tokens]. Returns their log-probabilities, [tokens], and the correct count."""
    with torch.autocast(labels.device.type, enabled=False):
        return _Logprobs.apply(*projection, labels, softmax)


class _Product:
    """inputs @ weight.T in chunks of rows, and the gradients of both, which are summed in at least fp32."""

    def __init__(
        self, inputs: Tensor, weight: Tensor, dtype: torch.dtype, for_inputs: bool, for_weight: bool
    ) -> None:
        self._wide = at_least_fp32(dtype)
        self._inputs, self._weight = inputs.to(dtype), weight.to(dtype)
        self._input_gradient = torch.empty_like(inputs, dtype=self._wide) if for_inputs else None
        self._for_weight = for_weight
        self._weight_sum: Tensor | None = None
        self._logits: Tensor | None = None

    def logits(self, chunk: slice, bias: Tensor | None = None) -> Tensor:
        """They may take the memory of the chunk before: a CPU would map a large one afresh, page by page."""
        inputs = self._inputs[chunk]
        logits = matmul_nt(
            inputs, self._weight, bias, None if self._logits is None else self._logits[: len(inputs)]
        )
        if logits.is_cpu and logits.nbytes > LARGEST_IN_HEAP_BYTES and logits.dtype == self._wide:
            self._logits = logits
        return logits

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


class _ChunkedLogits:
    """A projection's logits, chunk by chunk, and the gradients of those of its tensors that need one."""

    def __init__(self, projection: Projection, needs: Sequence[bool]) -> None:
        hidden, weight, bias, low, up, dtype, self._softcap = projection
        self.wide = at_least_fp32(dtype)
        self._dtype = dtype
        self._main = _Product(hidden, weight, dtype, *needs[:2])
        self._lora = None if low is None or up is None else _Product(low, up, dtype, *needs[3:5])
        self._bias = None if bias is None else bias.to(dtype)
        self._bias_sum = weight.new_zeros(len(weight), dtype=self.wide) if needs[2] else None

    def __getitem__(self, chunk: slice) -> Tensor:
        logits = self._main.logits(chunk, self._bias)
        logits = logits.add_(self._lora.logits(chunk)) if self._lora else logits
        if not self._softcap:
            return logits
        self._tanh = logits.to(self.wide).div_(self._softcap).tanh_()
        return self._tanh * self._softcap

    def add_gradients(self, chunk: slice, gradient: Tensor) -> None:
        """gradient: [rows, columns], with respect to that chunk's logits, the last that were read."""
        if self._softcap:
            gradient = torch.ops.aten.tanh_backward(gradient, self._tanh)
        if self._bias_sum is not None:
            self._bias_sum += gradient.sum(0)
        gradient = gradient.to(self._dtype)
        for product in filter(None, (self._main, self._lora)):
            product.add_gradients(chunk, gradient)

    def gradients(self) -> tuple[Tensor | None, ...]:
        of_lora = self._lora.gradients() if self._lora else (None, None)
        return *self._main.gradients(), self._bias_sum, *of_lora


class _CrossEntropy(torch.autograd.Function):
    """Computes each chunk's gradients while its logits are at hand. The backward pass only scales them."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        projection = Projection(*arguments[:7])
        labels, softmax, divergence, smoothing, context.scale, with_gradients = arguments[7:]
        teacher, twins = (None, divergence) if isinstance(divergence, TwinKL) else (divergence, None)
        needs = [with_gradients and need for need in context.needs_input_grad[:5]]
        chunks = _ChunkedLogits(projection, needs)
        sums = projection.hidden.new_zeros(3, dtype=chunks.wide)
        for chunk in softmax.chunks(len(labels), projection.weight):
            logits = chunks[chunk]
            kl = teacher.on(chunk, logits.to(chunks.wide), softmax) if teacher else None
            differences = twins.differences(logits, chunks.wide) if twins else None
            probabilities, chunk_sums = softmax.score(logits, labels[chunk], chunks.wide, smoothing)
            del logits
            if twins and differences is not None:
                chunk_sums[0] += twins.add_gradient(probabilities, differences)
            if teacher and kl:
                chunk_sums[0] = teacher.label_weight * chunk_sums[0] + kl[0]
            sums += chunk_sums
            if not any(needs):
                continue
            gradient = softmax.gradient(probabilities, labels[chunk], smoothing)
            if teacher and kl:
                gradient = kl[1].add_(gradient, alpha=teacher.label_weight)
            if context.scale != 1:
                gradient *= context.scale
            chunks.add_gradients(chunk, gradient)
            del probabilities, gradient  # Free them before the next chunk's are made.
        context.save_for_backward(*chunks.gradients())
        loss, nll, correct = (each.clone() for each in sums)
        context.mark_non_differentiable(nll, correct)
        return loss, nll, correct

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        scale = output_gradients[0] / context.scale
        gradients = (None if each is None else each.contiguous() * scale for each in context.saved_tensors)
        return *gradients, *[None] * 8


class _Logprobs(torch.autograd.Function):
    """Saves each row's log-sum-exp, and recomputes each chunk's logits in the backward pass."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        projection, (labels, softmax) = Projection(*arguments[:7]), arguments[7:]
        chunks = _ChunkedLogits(projection, [False] * 5)
        totals, logprobs = (labels.new_empty(len(labels), dtype=chunks.wide) for _ in range(2))
        correct = totals.new_zeros(())
        for chunk in softmax.chunks(len(labels), projection.weight):
            logits = chunks[chunk].to(chunks.wide)
            totals[chunk], at_label, _, right = softmax.row_scores(logits, labels[chunk])
            del logits
            logprobs[chunk] = at_label - totals[chunk]
            correct += right
        context.save_for_backward(*projection[:5], labels, totals)
        context.options, context.softmax = projection[5:], softmax
        context.mark_non_differentiable(correct)
        return logprobs, correct

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, low, up, labels, totals = context.saved_tensors
        projection = Projection(hidden, weight, bias, low, up, *context.options)
        chunks, softmax = _ChunkedLogits(projection, context.needs_input_grad), context.softmax
        for chunk in softmax.chunks(len(labels), weight):
            probabilities = chunks[chunk].to(chunks.wide).sub_(totals[chunk, None]).exp_()
            gradient = softmax.subtract_at_labels(probabilities, labels[chunk], 1.0)
            chunks.add_gradients(chunk, gradient.mul_(-output_gradients[0][chunk, None]))
        return *(None if each is None else each.contiguous() for each in chunks.gradients()), *[None] * 4
