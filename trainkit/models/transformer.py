"""The native transformer, as encoder-decoder or decoder-only, on flat activations of [tokens, hidden]."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.kernels.attention import Attend, PackedAttention
from trainkit.kernels.device import allocate, to_device
from trainkit.kernels.dropout import Dropout
from trainkit.kernels.linear import Linear
from trainkit.kernels.norm import make_norm
from trainkit.kernels.positions import RoPE, positions_within, sinusoids
from trainkit.models.base import NO_DROPOUT, Model, ModelInputs, StackInputs
from trainkit.models.block import Block, EncoderOutput
from trainkit.models.lm_head import LMHead
from trainkit.records import Batch, Integers
from trainkit.seeds import derive_seed
from trainkit.specs.model import ModelSpec

_ESTIMATOR_WIDTHS = (3072, 1024)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        """Left to `init_weights`: drawing values on the meta device imports half of torch's compiler."""


class Stack(nn.Module):
    """Embeddings, blocks and a final norm."""

    def __init__(self, architecture: ModelSpec, name: str, vocabulary_size: int) -> None:
        super().__init__()
        self.config = config = architecture.stacks[name]
        self._encoding = architecture.position_encoding_type
        self._position_shift = architecture.position_shift
        self.embeddings = Embedding(vocabulary_size, config.hidden_size)
        if self._encoding == "Learned":
            assert architecture.n_positions
            self.position_embeddings = Embedding(architecture.n_positions, config.hidden_size)
        blocks = architecture.blocks(name)
        self.layers = nn.ModuleList(Block(spec, layer) for layer, spec in enumerate(blocks))
        self.final_norm = make_norm(blocks[-1].norm)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        memory: EncoderOutput | None = None,
        dropout: Dropout = NO_DROPOUT,
    ) -> Tensor:
        """tokens, positions: [tokens]. Returns [tokens, hidden]."""
        inputs = StackInputs(tokens, positions, attend)
        hidden = self.through(range(len(self.layers)), self.embed(inputs, dropout), inputs, memory, dropout)
        return self.final_norm(hidden)

    def embed(self, tokens: StackInputs, dropout: Dropout) -> Tensor:
        return dropout(self._embed(tokens.ids, tokens.positions), "embeddings")

    def through(
        self,
        layers: range,
        hidden: Tensor,
        tokens: StackInputs,
        memory: EncoderOutput | None,
        dropout: Dropout,
    ) -> Tensor:
        """[tokens, hidden] -> the same, after those blocks."""
        rope = RoPE.at(tokens.positions, self.config) if self._encoding == "Rotary" else None
        for layer in layers:
            hidden = self.layers[layer](hidden, tokens.attend, rope, memory, dropout.at(layer))
        return hidden

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        embedded, width = self.embeddings(tokens), self.config.hidden_size
        if self._encoding == "Rotary":
            return embedded
        if self._encoding == "Learned":
            return embedded + self.position_embeddings(positions)
        interleaved = self._encoding == "SinusoidalInterleaved"
        waves = sinusoids(positions + self._position_shift, width, interleaved=interleaved)
        return embedded * width**0.5 + waves.to(embedded.dtype)


class NativeModel(Model):
    """Built on the meta device: give it memory with `materialize`, and then values."""

    def __init__(self, architecture: ModelSpec, source_size: int, target_size: int) -> None:
        super().__init__()
        self.architecture = architecture
        self.allow_fused_attention = True
        encoder, decoder = architecture.encoder, architecture.decoder
        with torch.device("meta"):
            self.encoder = Stack(architecture, "encoder", source_size) if encoder else None
            self.decoder = Stack(architecture, "decoder", target_size)
            self.generator = Linear(decoder.hidden_size, target_size, bias=architecture.generator_bias)
            self.estimator = Estimator(decoder.hidden_size) if architecture.add_estimator else None
        self._tie()

    def materialize(self, device: torch.device, dtype: torch.dtype = torch.float32) -> "NativeModel":
        allocate(self, device, dtype)
        return self

    def _tie(self) -> None:
        if self.encoder and self.architecture.share_embeddings:
            self.decoder.embeddings.weight = self.encoder.embeddings.weight
        if self.architecture.share_decoder_embeddings:
            self.generator.weight = self.decoder.embeddings.weight

    @property
    def lm_head(self) -> LMHead:
        return LMHead(self.generator)

    def blocks(self) -> list[Block]:
        return [each for each in self.modules() if isinstance(each, Block)]

    def forward(self, batch: Batch | ModelInputs, dropout: Dropout = NO_DROPOUT) -> Tensor:
        inputs = batch if isinstance(batch, ModelInputs) else self.inputs(batch)
        memory = encoder_output(self._encoded(inputs.source, dropout) if inputs.source else None, inputs)
        target = inputs.target
        return self.decoder(target.ids, target.positions, target.attend, memory, dropout.in_stack("decoder"))

    def inputs(self, batch: Batch) -> ModelInputs:
        lengths, window = batch.target_lengths, self.decoder.config.sliding_window
        attend = self.attention(lengths, lengths, causal=True, window=window)
        target = StackInputs(self.ids(batch.inputs), positions_within(lengths, self.device), attend)
        if not self.encoder:
            return ModelInputs(None, target, None, batch, slice(None), batch.rows)
        assert batch.source is not None and batch.source_lengths is not None
        source = self._source(batch.source, batch.source_lengths)
        attend_to_source = self.attention(lengths, batch.source_lengths)
        return ModelInputs(source, target, attend_to_source, batch, slice(None), batch.rows)

    def encode(self, source: Integers, lengths: Integers) -> Tensor:
        """source: [source tokens]. lengths: [sequences]. Returns [source tokens, hidden]."""
        return self._encoded(self._source(source, lengths), NO_DROPOUT)

    def _source(self, source: Integers, lengths: Integers) -> StackInputs:
        assert self.encoder
        attend = self.attention(lengths, lengths, window=self.encoder.config.sliding_window)
        return StackInputs(self.ids(source), positions_within(lengths, self.device), attend)

    def _encoded(self, source: StackInputs, dropout: Dropout) -> Tensor:
        assert self.encoder
        return self.encoder(source.ids, source.positions, source.attend, None, dropout.in_stack("encoder"))

    def attention(
        self, query_lengths: Integers, key_lengths: Integers, *, causal: bool = False, window: int = 0
    ) -> PackedAttention:
        fused = self.allow_fused_attention
        return PackedAttention(
            query_lengths, key_lengths, self.device, causal=causal, window=window, allow_fused=fused
        )

    def ids(self, array: Integers) -> Tensor:
        return to_device(array, self.device).long()


def encoder_output(states: Tensor | None, inputs: ModelInputs) -> EncoderOutput | None:
    """states: [source tokens, encoder width], or None without an encoder."""
    return (
        None
        if states is None or not inputs.attend_to_source
        else EncoderOutput(states, inputs.attend_to_source)
    )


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
    wide = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
    owners = to_device(np.repeat(np.arange(len(lengths)), lengths)[places], hidden.device)
    sums = wide.new_zeros(len(lengths), wide.shape[1]).index_add(0, owners, wide)
    return sums / to_device(lengths, hidden.device)[:, None]


def init_weights(
    model: nn.Module, method: str, spread: float, seed: int, names: Iterable[str] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Initial weights, one full tensor at a time, for `names` or for all.

    Each is drawn on the CPU from a seed of its name, so no device or layout changes it.
    `spread` is the bound of `uniform` or the deviation of `normal`; 0 keeps each layer's own rule.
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
        values.fill_(1.0 if kind == "weight" else 0.0)
    elif method == "xavier_uniform" and kind == "bias":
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
