"""Gives each rank its tokens of a micro-batch, with their positions in the whole."""

from collections import Counter
from dataclasses import dataclass, field

from trainkit.config.sections.distributed import SequenceParallelConfig
from trainkit.models.base import ModelInputs, StackInputs
from trainkit.models.transformer import NativeModel
from trainkit.parallel.activation_comm import ActivationComm
from trainkit.parallel.sequence.attention import SplitAttention
from trainkit.parallel.sequence.partition import KeyRanges, SequencePartition, Work, split
from trainkit.records import Batch, Integers
from trainkit.specs.model import ModelSpec, StackConfig


def partition_batch(
    batch: Batch,
    architecture: ModelSpec,
    config: SequenceParallelConfig,
    ranks: int,
    *,
    limited: bool = True,
) -> dict[str, SequencePartition]:
    """The attention of the `decoder`, and with a source also of the `encoder`, and `cross` between them."""

    def divided(
        key_ranges: KeyRanges, stack: StackConfig, cross_ranges: KeyRanges | None = None
    ) -> SequencePartition:
        shares = split(Work(key_ranges, _token_cost(stack), cross_ranges), ranks, config, limited=limited)
        return SequencePartition(key_ranges, shares, shares)

    encoder, decoder = architecture.encoder, architecture.decoder
    causal = KeyRanges(batch.target_lengths, causal=True, window=decoder.sliding_window)
    if encoder is None or batch.source_lengths is None:
        return {"decoder": divided(causal, decoder)}
    crossing = KeyRanges(batch.target_lengths, key_lengths=batch.source_lengths)
    source = divided(KeyRanges(batch.source_lengths, window=encoder.sliding_window), encoder)
    target = divided(causal, decoder, crossing)
    return {
        "encoder": source,
        "decoder": target,
        "cross": SequencePartition(crossing, target.queries, source.keys),
    }


def _token_cost(stack: StackConfig) -> int:
    """In query-key pairs, each of which takes two products of the heads' width."""
    block = stack.block(causal=False)
    return sum(each.cost().per_token for each in block.layers.values()) // block.attention.cost().per_pair


def ulysses_size(
    architecture: ModelSpec, config: SequenceParallelConfig, ranks: int, tensor_ranks: int, node_ranks: int
) -> int:
    stacks = architecture.stacks.values()
    heads = [(stack.heads // tensor_ranks, stack.key_heads // tensor_ranks) for stack in stacks]
    return config.ulysses_size(ranks, node_ranks // tensor_ranks, heads)


@dataclass(frozen=True)
class SequenceSharder:
    """`work` counts the tokens that this rank has trained on, and the unmasked pairs of their queries."""

    line: ActivationComm
    config: SequenceParallelConfig
    ulysses_size: int
    work: Counter[str] = field(default_factory=Counter)

    def feed(self, model: NativeModel, batch: Batch, *, trains: bool = True) -> ModelInputs:
        """Only training keeps activations, so only there is a share's length limited."""
        rank = self.line.rank
        divisions = partition_batch(batch, model.architecture, self.config, self.line.size, limited=trains)
        attends = {
            name: SplitAttention(self.line, self.config, each, self.ulysses_size, model.allow_fused_attention)
            for name, each in divisions.items()
        }

        def tokens(name: str, ids: Integers) -> StackInputs:
            own = divisions[name].queries[rank]
            return StackInputs(
                model.ids(ids[own]), model.ids(divisions[name].key_ranges.positions[own]), attends[name]
            )

        source = None if batch.source is None else tokens("encoder", batch.source)
        target = tokens("decoder", batch.inputs)
        if trains and batch.rows:
            self.work["tokens"] += sum(len(each.ids) for each in (source, target) if each)
            self.work["attention_pairs"] += sum(each.pairs()[rank] for each in divisions.values())
        places = divisions["decoder"].queries[rank]
        return ModelInputs(
            source, target, attends.get("cross"), batch, places, batch.rows if rank == 0 else 0
        )
