"""Shards a micro-batch's tokens across the ranks, and keeps their positions in the full sequences."""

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
    """Partition the `decoder`'s attention, and with a source also the `encoder`'s and `cross`."""

    def partition(
        key_ranges: KeyRanges, stack: StackConfig, cross_ranges: KeyRanges | None = None
    ) -> SequencePartition:
        shards = split(Work(key_ranges, _token_cost(stack), cross_ranges), ranks, config, limited=limited)
        return SequencePartition(key_ranges, shards, shards)

    encoder, decoder = architecture.encoder, architecture.decoder
    causal = KeyRanges(batch.target_lengths, causal=True, window=decoder.sliding_window)
    if encoder is None or batch.source_lengths is None:
        return {"decoder": partition(causal, decoder)}
    crossing = KeyRanges(batch.target_lengths, key_lengths=batch.source_lengths)
    source = partition(KeyRanges(batch.source_lengths, window=encoder.sliding_window), encoder)
    target = partition(causal, decoder, crossing)
    return {
        "encoder": source,
        "decoder": target,
        "cross": SequencePartition(crossing, target.queries, source.keys),
    }


def _token_cost(stack: StackConfig) -> int:
    """The cost of a token's projections, in query-key pairs."""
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
    """Builds a rank's model inputs. `work` counts the tokens and unmasked pairs that it has trained on."""

    comm: ActivationComm
    config: SequenceParallelConfig
    ulysses_size: int
    work: Counter[str] = field(default_factory=Counter)

    def inputs(self, model: NativeModel, batch: Batch, *, trains: bool = True) -> ModelInputs:
        """This rank's shard of `batch`. Only training saves activations, so only it limits the length."""
        rank = self.comm.rank
        partitions = partition_batch(batch, model.architecture, self.config, self.comm.size, limited=trains)
        attends = {
            name: SplitAttention(self.comm, self.config, each, self.ulysses_size, model.allow_fused_attention)
            for name, each in partitions.items()
        }

        def tokens(name: str, ids: Integers) -> StackInputs:
            local = partitions[name].queries[rank]
            return StackInputs(
                model.ids(ids[local]), model.ids(partitions[name].key_ranges.positions[local]), attends[name]
            )

        source = None if batch.source is None else tokens("encoder", batch.source)
        target = tokens("decoder", batch.inputs)
        if trains and batch.rows:
            self.work["tokens"] += sum(len(each.ids) for each in (source, target) if each)
            self.work["attention_pairs"] += sum(each.pairs()[rank] for each in partitions.values())
        positions = partitions["decoder"].queries[rank]
        return ModelInputs(
            source, target, attends.get("cross"), batch, positions, batch.rows if rank == 0 else 0
        )
