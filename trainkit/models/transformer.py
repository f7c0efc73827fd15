"""The native transformer, as encoder-decoder or decoder-only, on flat activations of [tokens, hidden]."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.kernels.attention import PackedAttention, by_window
from trainkit.kernels.device import at_least_fp32, to_device
from trainkit.kernels.dropout import Dropout
from trainkit.kernels.linear import Linear
from trainkit.kernels.norm import GemmaRmsNorm, make_norm
from trainkit.kernels.positions import RoPE, positions_within, sinusoids
from trainkit.models.base import NO_DROPOUT, Model, ModelInputs, StackInputs
from trainkit.models.block import Block, EncoderOutput
from trainkit.models.lm_head import LMHead, RewardHead
from trainkit.models.shared_prefixes import with_shared_prefixes
from trainkit.records import Batch, Integers
from trainkit.seeds import derive_seed
from trainkit.specs.experts import expert_layers
from trainkit.specs.model import ModelSpec

_ESTIMATOR_WIDTHS = (3072, 1024)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        """Left to `init_weights`: drawing values on the meta device imports half of torch's compiler."""


class Stack(nn.Module):
    """Embeddings, blocks and a final norm. `input_modules` name the modules that come before the blocks."""

    def __init__(self, architecture: ModelSpec, name: str, vocabulary_size: int) -> None:
        super().__init__()
        self.config = config = architecture.stacks[name]
        self._encoding = architecture.position_encoding_type
        self._position_shift = architecture.position_shift
        self._padding_id = architecture.padding_id
        self._embedding_scale = architecture.embedding_scale(name)
        self.embeddings = Embedding(vocabulary_size, config.hidden_size)
        if self._encoding == "Learned":
            assert architecture.n_positions
            rows = architecture.n_positions + architecture.position_shift
            self.position_embeddings = Embedding(rows, config.hidden_size)
        if config.embedding_norm:
            self.embedding_norm = make_norm(config.norm)
        self.input_modules = [child for child, _ in self.named_children()]
        blocks = architecture.blocks(name)
        self.layers = nn.ModuleList(Block(spec, layer) for layer, spec in enumerate(blocks))
        self.final_norm = make_norm(config.norm) if config.has_final_norm else nn.Identity()
        self._ropes = [each.attention.rope for each in blocks]
        # Layers with equal settings share one table, under the number of the first of them.
        self._rope_owners = [self._ropes.index(each) for each in self._ropes]

    def forward(
        self, inputs: StackInputs, memory: EncoderOutput | None = None, dropout: Dropout = NO_DROPOUT
    ) -> Tensor:
        """Returns [tokens, hidden]."""
        hidden = self.through(range(len(self.layers)), self.embed(inputs, dropout), inputs, memory, dropout)
        return self.final_norm(hidden)

    def embed(self, inputs: StackInputs, dropout: Dropout) -> Tensor:
        embedded = self.embeddings(inputs.ids)
        if self._padding_id is not None and embedded.requires_grad:
            # As torch's `padding_idx`, in sharded and adapted embeddings too. A tied head trains the row.
            embedded = embedded.where((inputs.ids != self._padding_id)[:, None], embedded.detach())
        if self._embedding_scale != 1:
            embedded = embedded * self._embedding_scale
        if self._encoding == "Learned":
            embedded = embedded + self.position_embeddings(inputs.positions + self._position_shift)
        elif self._encoding != "Rotary":
            waves = sinusoids(
                inputs.positions + self._position_shift, self.config.hidden_size, self._encoding
            )
            embedded = embedded + waves.to(embedded.dtype)
        return dropout.on_embeddings()(
            self.embedding_norm(embedded) if self.config.embedding_norm else embedded, "embeddings"
        )

    def through(
        self,
        layers: range,
        hidden: Tensor,
        inputs: StackInputs,
        memory: EncoderOutput | None,
        dropout: Dropout,
    ) -> Tensor:
        """Runs those blocks. [tokens, hidden] -> the same."""
        ropes = {
            owner: RoPE.at(inputs.positions, inputs.lengths, settings, self.config.rotary_width)
            for owner in {self._rope_owners[layer] for layer in layers}
            if (settings := self._ropes[owner])
        }
        for layer in layers:
            rope = ropes.get(self._rope_owners[layer])
            hidden = self.layers[layer](hidden, inputs.attend, rope, memory, dropout.at(layer))
        return hidden


class NativeModel(Model):
    """trainkit's own transformer: the only model that takes tensor, pipeline and sequence parallelism."""

    def __init__(self, architecture: ModelSpec, source_size: int, target_size: int) -> None:
        super().__init__()
        self.architecture = architecture
        encoder, decoder = architecture.encoder, architecture.decoder
        with torch.device("meta"):
            self.encoder = Stack(architecture, "encoder", source_size) if encoder else None
            self.decoder = Stack(architecture, "decoder", target_size)
            self.generator = Linear(decoder.hidden_size, target_size, bias=architecture.generator_bias)
            self.estimator = Estimator(decoder.hidden_size) if architecture.add_estimator else None
            self.score = RewardHead(decoder.hidden_size) if architecture.add_score else None
        if self.encoder and architecture.share_embeddings:
            self.decoder.embeddings.weight = self.encoder.embeddings.weight
        if architecture.share_decoder_embeddings:
            self.generator.weight = self.decoder.embeddings.weight

    @property
    def lm_head(self) -> LMHead:
        spec = self.architecture
        return LMHead(self.generator, scale=spec.logit_scale, softcap=spec.logit_softcap, reward=self.score)

    def blocks(self) -> list[Block]:
        return [each for each in self.modules() if isinstance(each, Block)]

    def forward(self, batch: Batch | ModelInputs, dropout: Dropout = NO_DROPOUT) -> Tensor:
        inputs = batch if isinstance(batch, ModelInputs) else self.inputs(batch)
        states = None
        if self.encoder and inputs.source:
            states = self.encoder(inputs.source, None, dropout.in_stack("encoder"))
        hidden = self.decoder(inputs.target, encoder_output(states, inputs), dropout.in_stack("decoder"))
        return hidden if inputs.copies is None else hidden.index_select(0, inputs.copies)

    def inputs(self, batch: Batch) -> ModelInputs:
        inputs = self._full_inputs(batch)
        return with_shared_prefixes(inputs) if batch.shares_prefixes and self._may_share else inputs

    @cached_property
    def _may_share(self) -> bool:
        """LongRoPE's table depends on a sequence's length, and the experts' loads count every token."""
        stacks = self.architecture.stacks.values()
        has_tables = any(each.rope_config.scaling_type == "longrope" for each in stacks)
        return not (has_tables or expert_layers(self.architecture))

    def _full_inputs(self, batch: Batch) -> ModelInputs:
        target = self.stack_inputs("decoder", batch.inputs, batch.target_lengths)
        if not self.encoder:
            return ModelInputs(None, target, None, batch, slice(None), batch.rows)
        assert batch.source is not None and batch.source_lengths is not None
        source = self.stack_inputs("encoder", batch.source, batch.source_lengths)
        attend_to_source = self.cross_attention(batch.target_lengths, batch.source_lengths)
        return ModelInputs(source, target, attend_to_source, batch, slice(None), batch.rows)

    def stack_inputs(self, stack: str, ids: Integers, lengths: Integers) -> StackInputs:
        """ids: [tokens]. lengths: [sequences]."""
        config = self.architecture.stacks[stack]
        attention = partial(
            PackedAttention,
            causal=stack == "decoder",
            softcap=config.attention_softcap,
            allow_fused=self.allow_fused_attention,
        )
        attends = {
            each: attention(lengths, lengths, self.device, window=each) for each in set(config.windows)
        }
        positions = positions_within(lengths, self.device)
        return StackInputs(
            self.ids(ids), positions, lengths.repeat(lengths), by_window(attends, config.windows)
        )

    def cross_attention(self, query_lengths: Integers, key_lengths: Integers) -> PackedAttention:
        softcap, fused = self.architecture.decoder.attention_softcap, self.allow_fused_attention
        return PackedAttention(query_lengths, key_lengths, self.device, softcap=softcap, allow_fused=fused)


def encoder_output(states: Tensor | None, inputs: ModelInputs) -> EncoderOutput | None:
    """states: [source tokens, encoder width], or None without an encoder."""
    attend = inputs.attend_to_source
    return EncoderOutput(states, attend) if attend and states is not None else None


class Estimator(nn.Module):
    """A head that estimates a sequence's quality from the mean of its decoder states."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.first = Linear(hidden_size, _ESTIMATOR_WIDTHS[0])
        self.second = Linear(*_ESTIMATOR_WIDTHS)
        self.output = Linear(_ESTIMATOR_WIDTHS[1], 1)

    def forward(self, means: Tensor) -> Tensor:
        """[sequences, hidden] -> [sequences]"""
        return self.output(self.second(self.first(means).relu()).relu())[:, 0]


def sequence_means(hidden: Tensor, lengths: Integers, places: Integers | slice = slice(None)) -> Tensor:
    """[tokens, hidden] -> [sequences, hidden], in at least fp32.

    If `hidden` holds only the tokens at `places`, this is their share of each mean.
    """
    wide = hidden.to(at_least_fp32(hidden.dtype))
    owners = to_device(np.repeat(np.arange(len(lengths)), lengths)[places], hidden.device)
    sums = wide.new_zeros(len(lengths), wide.shape[1]).index_add(0, owners, wide)
    return sums / to_device(lengths, hidden.device)[:, None]


def init_weights(
    model: nn.Module, method: str, spread: float, seed: int, names: Iterable[str] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Initial weights, one full tensor at a time, for `names` or for all.

    Each is drawn on the CPU from a seed of its name, so no device or layout changes it.
    `spread` is the bound of `uniform` or the deviation of `normal`; 0 keeps torch's default for each layer.
    """
    parameters = dict(model.named_parameters())
    for name in parameters if names is None else names:
        owner_name, _, kind = name.rpartition(".")
        generator = torch.Generator().manual_seed(derive_seed(seed, "weights", name))
        values = torch.empty(parameters[name].shape)
        _fill(values, model.get_submodule(owner_name), kind, method, spread, generator)
        yield name, values


def _fill(
    values: Tensor, owner: nn.Module, kind: str, method: str, spread: float, generator: torch.Generator
) -> None:
    if isinstance(owner, nn.LayerNorm | nn.RMSNorm):
        values.fill_(1.0 if kind == "weight" and not isinstance(owner, GemmaRmsNorm) else 0.0)
    elif isinstance(owner, RewardHead) or (method == "xavier_uniform" and kind == "bias"):
        values.zero_()
    elif method == "xavier_uniform":
        nn.init.xavier_uniform_(values, generator=generator)
    elif spread and method == "uniform":
        values.uniform_(-spread, spread, generator=generator)
    elif spread:
        values.normal_(0.0, spread, generator=generator)
    elif isinstance(owner, nn.Linear):
        bound = 1 / math.sqrt(owner.in_features)
        values.uniform_(-bound, bound, generator=generator)
    else:
        values.normal_(generator=generator)
