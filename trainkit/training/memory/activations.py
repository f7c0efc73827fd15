"""Estimates a rank's peak activation memory in one forward and backward pass."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from trainkit.config.sections.training import TrainingConfig
from trainkit.kernels.attention import always_fuses, has_fused_kernel, is_banded
from trainkit.kernels.cross_entropy import chunk_rows
from trainkit.kernels.experts import can_group
from trainkit.kernels.padded_groups import group_by_length
from trainkit.models.block import Attention, Block
from trainkit.models.lm_head import LMHead
from trainkit.models.mlp import MLP
from trainkit.models.moe import MoE
from trainkit.models.transformer import NativeModel
from trainkit.parallel.stages import Part, Stage
from trainkit.records import Integers
from trainkit.specs.block import AttentionSpec, MLPSpec, NormSpec


@dataclass(frozen=True)
class Lengths:
    """A pass's sequences. All are [sequences], and `source` is None without an encoder."""

    source: Integers | None
    target: Integers
    supervised: Integers
    group: int = 1

    def __getitem__(self, part: slice | Integers) -> "Lengths":
        return Lengths(
            None if self.source is None else self.source[part],
            self.target[part],
            self.supervised[part],
            self.group,
        )

    @property
    def tokens(self) -> int:
        """The tokens of the longer side."""
        return int(max(self.of(each).sum() for each in ("encoder", "decoder")))

    def of(self, stack: str) -> Integers:
        return self.source if stack == "encoder" and self.source is not None else self.target


@dataclass(frozen=True)
class Cost:
    """`kept` from the forward pass to the backward pass, and `scratch` on top of that for a moment."""

    kept: float
    scratch: float


@dataclass(frozen=True)
class BlockCost:
    """A block keeps `kept`, or just its `input` if it is checkpointed. `peak` is in its backward pass."""

    input: float
    kept: float
    peak: float


@dataclass(frozen=True)
class LayerCosts:
    """The bytes that each layer saves for its backward pass on one rank, and needs while that runs.

    They follow what the kernels save, tensor by tensor. The tests compare them with real allocations.
    """

    training: TrainingConfig
    device: torch.device
    tensor_ranks: int
    sequence_ranks: int

    @cached_property
    def computed(self) -> int:
        """The bytes per element of the compute dtype."""
        return self.training.torch_compute_dtype.itemsize

    @cached_property
    def stored(self) -> int:
        """The bytes per element of a weight, and of the residual stream."""
        return self.training.storage_dtype.itemsize

    @cached_property
    def mask(self) -> int:
        return int(any(self.training.dropout))

    @cached_property
    def activation_mask(self) -> int:
        rate = self.training.activation_dropout
        return self.mask if rate is None else int(rate > 0)

    @cached_property
    def embedding_mask(self) -> int:
        rate = self.training.embedding_dropout
        return self.mask if rate is None else int(rate > 0)

    def tokens(self, lengths: Integers) -> float:
        return int(lengths.sum()) / self.sequence_ranks

    def block(self, block: Block, stack: str, lengths: Lengths) -> BlockCost:
        spec, queries = block.spec, lengths.of(stack)
        checkpointed = self.training.checkpointed_parts(self.sequence_ranks)
        parts = [("mha", self._attention(block.self_attn, spec.attention, queries, queries))]
        if spec.cross_attention:
            keys = lengths.of("encoder")
            parts.append(("mha", self._attention(block.context_attn, spec.cross_attention, queries, keys)))
        parts.append(("ffn", self._feed_forward(block, self.tokens(queries))))
        if self.training.use_dora:
            for at, path in enumerate(spec.layers):
                kind, cost = parts[at]
                parts[at] = kind, Cost(cost.kept + self._dora(block, path, queries, lengths), cost.scratch)
        stream = self.tokens(queries) * spec.norm.width * self.stored
        # Each of a sublayer's norms keeps its input, and its output's dropout a mask.
        norms = sum(map(bool, spec.norms("mlp")))
        around = stream * (norms * self._norm_copies(spec.norm) + self.mask / self.stored)
        held = [around + (stream if kind in checkpointed else each.kept) for kind, each in parts]
        kept = sum(held)
        # A checkpointed sublayer runs again from the input that it kept, once the later ones are freed.
        peak = 2 * stream + max(
            each.scratch + (sum(held[:at]) + around + each.kept if kind in checkpointed else kept)
            for at, (kind, each) in enumerate(parts)
        )
        return BlockCost(stream, stream if "block" in checkpointed else kept, peak)

    def loss(self, head: LMHead, lengths: Lengths) -> float:
        """The most that the final norm, the output layer and the loss hold, in either direction."""
        generator = head.layer
        width, vocabulary = generator.in_features, generator.out_features
        rows = self.tokens(lengths.supervised)
        states = (2 * self.tokens(lengths.target) + rows) * width * self.stored
        weights = vocabulary * width / self.tensor_ranks * _is_trained(generator)
        if getattr(generator, "magnitude", None) is not None:
            weights = (
                3 * vocabulary * width / self.tensor_ranks
            )  # DoRA's term, its two copies and its gradient.
        gradients = 4 * (rows * width + weights)
        logits = min(rows, chunk_rows(vocabulary, self.device)) * vocabulary / self.tensor_ranks
        # In 16 bits the inputs and the weight are cast, and each chunk's weight gradient comes in 16 bits.
        narrow = self.computed * (self.computed < 4)
        casts = (rows * width + weights) * narrow * (self.stored == 4) + weights * narrow
        # On the CPU, an unsharded softmax overwrites its logits, though a cap keeps their tanh.
        wide = 4 if self.device.type == "cpu" and self.tensor_ranks == 1 and not head.softcap else 8
        return states + gradients + max(gradients, casts + logits * (wide + narrow))

    def _dora(self, block: Block, path: str, queries: Integers, lengths: Lengths) -> float:
        """Each of a sublayer's adapted layers keeps its output, for the gradient of its magnitude."""
        sublayer, values = block.get_submodule(path), 0.0
        for name, spec in block.spec.layers[path].modules().items():
            if (magnitude := getattr(sublayer.get_submodule(name), "magnitude", None)) is not None:
                tokens = self.tokens(lengths.of("encoder") if spec.reads_encoder else queries)
                values += tokens * len(magnitude) / (self.tensor_ranks if spec.tp == "colwise" else 1)
        share = sublayer.spec.top_k / sublayer.spec.experts if isinstance(sublayer, MoE) else 1
        return values * share * self.computed

    def _norm_copies(self, norm: NormSpec) -> int:
        """Without a fused kernel, a 16-bit RMS norm keeps two fp32 tensors and one more."""
        return 5 if norm.kind == "rms" and self.stored < 4 and self.device.type == "cpu" else 1

    def _feed_forward(self, block: Block, tokens: float) -> Cost:
        if isinstance(block.mlp, MoE):
            return self._experts(block.mlp, tokens)
        assert isinstance(block.spec.ffn, MLPSpec)
        return self._mlp(block.mlp, block.spec.ffn, tokens)

    def _experts(self, layer: MoE, tokens: float) -> Cost:
        """The load is taken to be even, over the experts and over the ranks that hold them."""
        spec, size = layer.spec, self.computed
        rows, width, inner = tokens * spec.top_k, spec.expert.width, spec.expert.inner_width
        stream, gathered = tokens * width, rows * width * size
        # The router's input and probabilities are in fp32, and a row has three indices and a weight.
        reads = any(each.requires_grad for each in layer.router.parameters())
        routing = 4 * (stream * reads + tokens * spec.experts) + 28 * rows
        (*_, last), ranks = layer.experts, self.training.expert_parallel_size
        weights = sum(each.numel() for each in last.parameters() if each.requires_grad) * spec.experts / ranks
        if not (plain := layer.plain_experts() if self.tensor_ranks == 1 else []):
            assert isinstance(last, MLP)
            each = self._mlp(last, spec.expert, rows / spec.experts * ranks)
            return Cost(routing + each.kept * spec.experts / ranks + gathered, 2 * gathered)
        lows = sum(len(each.lora_A) for each in plain[-1].values() if each.lora_A is not None)
        kept = routing + rows * size * (lows + inner * (1 + spec.expert.gated))
        running = rows * size * (3 * width + 3 * inner)
        if self.device.type == "cuda" and can_group(self.training.torch_compute_dtype, plain):
            running += 2 * spec.experts / ranks * width * inner * size  # The matrices, cast and stacked.
        else:
            running *= ranks / spec.experts
        # All of the layer's gradients exist before any is widened or accumulated.
        scratch = running + 4 * stream + weights * size * (size != self.stored)
        if ranks > 1:
            return Cost(kept + 2 * gathered, scratch + 2 * gathered)
        return Cost(kept + stream * size * (size < 4 or not reads), scratch)

    def _mlp(self, mlp: MLP, spec: MLPSpec, tokens: float) -> Cost:
        inner = tokens * spec.inner_width / self.tensor_ranks
        entries = [mlp.gate_up_proj] if mlp.up_proj is None else [mlp.gate_up_proj, mlp.up_proj]
        kept = self._linears(entries, tokens * spec.width, self.stored)
        output = self._linears([mlp.down_proj], inner, self.computed)
        if spec.activation == "relu" and not spec.gated:
            return Cost(kept + max(output, inner * self.computed), 2 * inner * self.computed)
        if getattr(mlp.down_proj, "recomputes_input", False) and self.tensor_ranks == 1:
            output = 0
        kept += output + inner * (len(entries) * self.computed + self.activation_mask)
        # The activation's backward pass runs when the last layer has released its input.
        gradient = inner * self.computed
        return Cost(kept, max(gradient, gradient * (1 + len(entries) + self.activation_mask) - output))

    def _attention(self, layer: Attention, spec: AttentionSpec, queries: Integers, keys: Integers) -> Cost:
        entries, normed = [layer.linear_keys, layer.linear_values], self.tokens(queries) * spec.width
        inner = self.tokens(queries) * self._width(spec.heads, spec)
        if spec.encoder_width is None:
            kept = self._linears([layer.linear_query, *entries], normed, self.stored)
        else:
            # The encoder's output is there anyway, so only copies of it count.
            kept = self._linears([layer.linear_query], normed, self.stored)
            kept += self._linears(entries, self.tokens(keys) * spec.encoder_width, self.stored, is_kept=True)
        kept += (
            self.stored * inner * (bool(spec.query_norm) + bool(spec.key_norm) * spec.kv_heads / spec.heads)
        )
        if spec.clip:  # The clamps keep their inputs.
            kept += self.computed * (inner + 2 * self.tokens(keys) * self._width(spec.kv_heads, spec))
        core, keeps_output = self._attend(spec, queries, keys)
        kept += core.kept + self._linears([layer.final_linear], inner, self.computed, is_kept=keeps_output)
        return Cost(kept, core.scratch)

    def _attend(self, spec: AttentionSpec, queries: Integers, keys: Integers) -> tuple[Cost, bool]:
        """The attention kernel's cost, and whether it saves the same tensor that it returns."""
        causal, window = spec.causal, spec.window
        training, size, is_cpu = self.training, self.computed, self.device.type == "cpu"
        width, key_width = (self._width(each, spec) for each in (spec.heads, spec.kv_heads))
        drops = any(training.attention_dropout)
        keeps_scores = drops or bool(spec.softcap)
        may_fuse = training.self_attn_backend == "flash"
        is_fused = (
            may_fuse
            and not keeps_scores
            and has_fused_kernel(self.device, training.torch_compute_dtype, spec.head_dim)
        )
        if is_fused or self.sequence_ranks > 1 or (may_fuse and always_fuses(self.device)):
            values = self.tokens(queries) * width + self.tokens(keys) * (width if is_fused else key_width)
            kept = 2 * size * values
            return Cost(kept, kept + 4 * self.tokens(queries) * width), True
        groups = [
            (len(each), queries[each].max(), keys[each].max()) for each in group_by_length(queries, keys)
        ]
        rows, query_length, key_length = np.array(groups, float).T
        query_slots, key_slots = rows @ query_length, rows @ key_length
        if keeps_scores:
            scores = rows * query_length * key_length * spec.heads / self.tensor_ranks
            tensors = size * (query_slots * width + 2 * key_slots * key_width)
            # The cap's tanh and the softmax in fp32, and any mask or cast with the weights after it.
            each = 4 + 4 * bool(spec.softcap) + drops + size * (drops or size < 4)
            scratch = scores.max() * (8 - size * (drops or size < 4))
            return Cost(tensors + scores.sum() * each, tensors + scratch), False
        size = 4 if is_cpu else size
        tensors = 2 * size * (query_slots * width + key_slots * (key_width if is_cpu else width))
        is_masked = (window > 0) & (key_length > window)
        windows = (query_length * key_length * (1 if causal else rows))[is_masked].sum()
        keeps_output = len(rows) == 1 and query_slots == queries.sum() and size == self.computed
        keeps_output = keeps_output and not (causal and is_banded(self.device, int(query_length[0])))
        return Cost(tensors + size * windows, tensors), keeps_output

    def _width(self, heads: int, spec: AttentionSpec) -> float:
        return heads * spec.head_dim / self.tensor_ranks

    def _linears(
        self, layers: Iterable[nn.Module], values: float, size: int, *, is_kept: bool = False
    ) -> float:
        """What layers keep of the one input that they read, which has `values` of `size` bytes.

        Under autocast each makes a separate copy of it, and one of its weight.
        """
        kept, shares_input = 0.0, False
        for layer in layers:
            has_adapter = getattr(layer, "lora_A", None) is not None
            if has_adapter and self.training.lora_dropout and "lora" not in self.training.use_ckpting:
                kept += values * (self.computed + 1)
            elif (has_adapter or _is_trained(layer)) and size != self.computed:
                kept += values * self.computed
            else:
                shares_input |= has_adapter or _is_trained(layer)
            if self.stored != self.computed:
                weights = sum(each.numel() for each in layer.parameters() if each.requires_grad)
                kept += weights * self.computed / self.tensor_ranks
        return kept + values * size * (shares_input and not is_kept)


def _is_trained(layer: nn.Module) -> bool:
    """Whether the layer's weight, apart from any adapter, gets a gradient."""
    return isinstance(layer.weight, nn.Parameter) and layer.weight.requires_grad


@dataclass(frozen=True)
class Activations:
    """The activations of the rank that runs `stages`. `model` is the full model, on the meta device.

    in_flight: the most passes that may await their backward pass there.
    frees_gradients: whether a step starts without gradients, so that its first pass has their room.
    """

    model: NativeModel
    stages: Sequence[Stage]
    layers: LayerCosts
    in_flight: float
    frees_gradients: bool

    @cached_property
    def blocks(self) -> list[Part]:
        return [part for stage in self.stages for part in stage.parts if part.layer is not None]

    def peaks(self, lengths: Lengths, passes: int) -> NDArray[np.float64]:
        """[blocks + 1]: of one of a step's `passes`, by the number of blocks that are checkpointed."""
        costs, count = self._block_costs(lengths), len(self.blocks)
        rows = [
            (each.input, each.kept, each.peak)
            for each in (costs[self._stand_ins[part]] for part in self.blocks)
        ]
        inputs, kept, running = np.reshape(rows, (count, 3)).T * (np.arange(count) >= self._first_trained)
        is_checkpointed = np.arange(count) < np.arange(count + 1)[:, None]
        # The columns are the blocks and then the loss, each at the moment of its backward pass.
        saved = np.where(is_checkpointed, inputs, kept * self._stays_on_device)
        below = np.pad(saved, ((0, 0), (1, 0))).cumsum(1)
        loss = 0 if self.stages[-1].gives else self.layers.loss(self.model.lm_head, lengths)
        # A tied embedding's gradient from the loss waits for the one from the embedding.
        tied = self._embedding_bytes * self._is_tied
        if self.frees_gradients and passes == 1:
            absent = np.cumsum([0, *self._block_gradients])
            running, last = np.append(running, loss - self._embedding_bytes) - absent, tied
        else:
            running, last = np.append(running + tied, loss), tied + self._embedding_bytes
        others = below[:, -1] * (min(passes, self.in_flight) - 1)
        return (
            self._around_blocks(lengths, passes)
            + others
            + (below + running).max(1).clip(max(last, self._update_bytes))
        )

    def scoring(self, lengths: Lengths) -> float:
        """A bound for a forward pass without gradients."""
        blocks = (each.peak for each in self._block_costs(lengths).values())
        return max([self.layers.loss(self.model.lm_head, lengths), *blocks])

    def _block_costs(self, lengths: Lengths) -> dict[Part, BlockCost]:
        parts = set(self._stand_ins.values())
        return {part: self.layers.block(self._block(part), part.stack, lengths) for part in parts}

    @cached_property
    def _stand_ins(self) -> dict[Part, Part]:
        """For each block, the last one with the same spec and trained weights, whose cost is its own."""
        kinds = [
            (part.stack, self._block(part).spec, trained)
            for part, trained in zip(self.blocks, self._block_gradients, strict=True)
        ]
        last = dict(zip(kinds, self.blocks, strict=True))
        return {part: last[kind] for part, kind in zip(self.blocks, kinds, strict=True)}

    def _block(self, part: Part) -> Block:
        block = self.model.get_submodule(part.modules[0])
        assert isinstance(block, Block)
        return block

    def _around_blocks(self, lengths: Lengths, passes: int) -> float:
        """The embeddings' masks, the encoder's output with its gradient, and a pipeline's buffers."""
        layers, stacks = self.layers, self.model.architecture.stacks
        values = {name: layers.tokens(lengths.of(name)) * each.hidden_size for name, each in stacks.items()}
        crossing = sum(values[name] for stage in self.stages for name in (*stage.takes, *stage.gives))
        return layers.embedding_mask * sum(values.values()) + layers.stored * (
            3 * values.get("encoder", 0) + passes * crossing
        )

    @cached_property
    def _stays_on_device(self) -> bool:
        """False if activations are offloaded to host memory."""
        is_extreme = self.layers.training.sequence_parallel.memory_optimization == "extreme"
        return not (is_extreme and self.layers.sequence_ranks > 1 and self.layers.device.type != "cpu")

    @cached_property
    def _block_gradients(self) -> list[float]:
        return [self._gradient_bytes(self._block(part)) for part in self.blocks]

    @cached_property
    def _first_trained(self) -> int:
        """Blocks below all that is trained keep nothing."""
        first = getattr(self.model, self.stages[0].parts[0].stack)
        if self.stages[0].takes or self._gradient_bytes(first.embeddings):
            return 0
        return next((number for number, each in enumerate(self._block_gradients) if each), len(self.blocks))

    @cached_property
    def _embedding_bytes(self) -> float:
        embedding = self.model.decoder.embeddings
        return (
            embedding.weight.numel() * self.layers.stored * _is_trained(embedding) / self.layers.tensor_ranks
        )

    @cached_property
    def _update_bytes(self) -> float:
        """A 16-bit weight and its gradient are cast to fp32 for their update."""
        largest = max((each.numel() for each in self.model.parameters() if each.requires_grad), default=0)
        training = self.layers.training
        shards = training.shards(training.parallel_dims(training.world_size).holders)
        return 8 * largest / (self.layers.tensor_ranks * shards) * (self.layers.stored < 4)

    @cached_property
    def _is_tied(self) -> bool:
        first = self.stages[0]
        return self.model.architecture.share_decoder_embeddings and not (first.gives or first.takes)

    def _gradient_bytes(self, module: nn.Module) -> float:
        values = sum(each.numel() for each in module.parameters() if each.requires_grad)
        layers = (each.experts for each in module.modules() if isinstance(each, MoE))
        of_experts = sum(
            each.numel() for layer in layers for each in layer.parameters() if each.requires_grad
        )
        values -= of_experts - of_experts // self.layers.training.expert_parallel_size
        return values * self.layers.stored / self.layers.tensor_ranks
