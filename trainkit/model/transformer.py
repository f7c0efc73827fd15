"""The transformer, as encoder-decoder or decoder-only. It returns hidden states, never logits."""

import torch
from torch import Tensor, nn

from trainkit.config.model import Architecture, StackConfig
from trainkit.model.attention import Attend, PackedAttention
from trainkit.model.block import Block, Memory, make_norm
from trainkit.model.dropout import Dropout
from trainkit.model.placement import allocate
from trainkit.model.positions import Rotation, positions_within, sinusoids
from trainkit.model.products import Linear
from trainkit.records import Batch, Integers

NO_DROPOUT = Dropout()


class Table(nn.Embedding):
    def reset_parameters(self) -> None:
        """Left to `initialise`: drawing normal values on the meta device imports half of torch's compiler."""


class Stack(nn.Module):
    """Embeddings, blocks and a final norm."""

    def __init__(
        self, architecture: Architecture, config: StackConfig, vocabulary_size: int, memory_width: int | None
    ) -> None:
        super().__init__()
        self.config = config
        self._encoding = architecture.position_encoding_type
        self.embeddings = Table(vocabulary_size, config.hidden_size)
        if self._encoding == "Learned":
            assert architecture.n_positions
            self.position_embeddings = Table(architecture.n_positions, config.hidden_size)
        self.layers = nn.ModuleList(Block(config, layer, memory_width) for layer in range(config.layers))
        self.final_norm = make_norm(config, config.hidden_size)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        memory: Memory | None = None,
        dropout: Dropout = NO_DROPOUT,
    ) -> Tensor:
        """tokens, positions: [tokens]. Returns [tokens, hidden]."""
        hidden = dropout(self._embed(tokens, positions), "embeddings")
        rotation = Rotation.at(positions, self.config) if self._encoding == "Rotary" else None
        for layer, block in enumerate(self.layers):
            hidden = block(hidden, attend, rotation, memory, dropout.at(layer))
        return self.final_norm(hidden)

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        embedded, width = self.embeddings(tokens), self.config.hidden_size
        if self._encoding == "Rotary":
            return embedded
        if self._encoding == "Learned":
            return embedded + self.position_embeddings(positions)
        waves = sinusoids(positions, width, interleaved=self._encoding == "SinusoidalInterleaved")
        return embedded * width**0.5 + waves.to(embedded.dtype)


class Transformer(nn.Module):
    """Built on the meta device: give it memory with `materialise`, and then values."""

    def __init__(self, architecture: Architecture, source_size: int, target_size: int) -> None:
        super().__init__()
        self.architecture = architecture
        self.allow_fused_attention = True
        encoder, decoder = architecture.encoder, architecture.decoder
        with torch.device("meta"):
            self.encoder = Stack(architecture, encoder, source_size, None) if encoder else None
            self.decoder = Stack(architecture, decoder, target_size, encoder.hidden_size if encoder else None)
            self.generator = Linear(decoder.hidden_size, target_size, bias=architecture.generator_bias)
        self._tie()

    def materialise(self, device: torch.device, dtype: torch.dtype = torch.float32) -> "Transformer":
        allocate(self, device, dtype)
        return self

    def _tie(self) -> None:
        if self.encoder and self.architecture.share_embeddings:
            self.decoder.embeddings.weight = self.encoder.embeddings.weight
        if self.architecture.share_decoder_embeddings:
            self.generator.weight = self.decoder.embeddings.weight

    @property
    def device(self) -> torch.device:
        return self.generator.weight.device

    def forward(self, batch: Batch, dropout: Dropout = NO_DROPOUT) -> Tensor:
        """The decoder's states, as [target tokens, hidden]."""
        lengths, memory = batch.target_lengths, None
        if self.encoder:
            assert batch.source is not None and batch.source_lengths is not None
            states = self.encode(batch.source, batch.source_lengths, dropout)
            memory = Memory(states, self.attention(lengths, batch.source_lengths))
        attend = self.attention(lengths, lengths, causal=True, window=self.decoder.config.sliding_window)
        positions = positions_within(lengths, self.device)
        return self.decoder(self.ids(batch.inputs), positions, attend, memory, dropout.at("decoder"))

    def encode(self, source: Integers, lengths: Integers, dropout: Dropout = NO_DROPOUT) -> Tensor:
        """source: [source tokens]. lengths: [sequences]. Returns [source tokens, hidden]."""
        assert self.encoder
        attend = self.attention(lengths, lengths, window=self.encoder.config.sliding_window)
        positions = positions_within(lengths, self.device)
        return self.encoder(self.ids(source), positions, attend, None, dropout.at("encoder"))

    def attention(
        self, query_lengths: Integers, key_lengths: Integers, *, causal: bool = False, window: int = 0
    ) -> PackedAttention:
        fused = self.allow_fused_attention
        return PackedAttention(
            query_lengths, key_lengths, self.device, causal=causal, window=window, allow_fused=fused
        )

    def ids(self, array: Integers) -> Tensor:
        return torch.from_numpy(array).to(self.device, torch.int64)
