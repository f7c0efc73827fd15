"""Shards a micro-batch's tokens across the ranks, and keeps their positions in the full sequences."""

from collections import Counter
from dataclasses import dataclass, field, replace

from trainkit.config.sections.distributed import SequenceParallelConfig
from trainkit.kernels.attention import by_window
from trainkit.models.base import Model, ModelInputs, StackInputs
from trainkit.parallel.activation_comm import ActivationComm
from trainkit.parallel.sequence.attention import SplitAttention
from trainkit.parallel.sequence.partition import KeyRanges, SequencePartition, Work, split
from trainkit.records import Batch, Integers
from trainkit.specs.block import BlockSpec
from trainkit.specs.model import ModelSpec


def partition_batch(
    batch: Batch,
    architecture: ModelSpec,
    config: SequenceParallelConfig,
    ranks: int,
    *,
    limited: bool = True,
) -> dict[str, SequencePartition]:
    """Partition the `decoder`'s attention, and with a source also the `encoder`'s and `cross`.

    A stack's tokens stay on their ranks in all layers, so the layers that reach furthest decide.
    """

    def partition(
        key_ranges: KeyRanges, stack: str, cross_ranges: KeyRanges | None = None
    ) -> SequencePartition:
        cost = _token_cost(architecture.blocks(stack)[-1])
        shards = split(Work(key_ranges, cost, cross_ranges), ranks, config, limited=limited)
        return SequencePartition(key_ranges, shards, shards)

    encoder, decoder = architecture.encoder, architecture.decoder
    causal = KeyRanges(batch.target_lengths, causal=True, window=min(decoder.windows))
    if encoder is None or batch.source_lengths is None:
        return {"decoder": partition(causal, "decoder")}
    crossing = KeyRanges(batch.target_lengths, key_lengths=batch.source_lengths)
    source = partition(KeyRanges(batch.source_lengths, window=min(encoder.windows)), "encoder")
    target = partition(causal, "decoder", crossing)
    return {
        "encoder": source,
        "decoder": target,
        "cross": SequencePartition(crossing, target.queries, source.keys),
    }


def with_window(partition: SequencePartition, window: int) -> SequencePartition:
    """The same tokens on the same ranks, for a layer with that sliding window."""
    ranges = partition.key_ranges
    return (
        partition
        if window == ranges.window
        else replace(partition, key_ranges=replace(ranges, window=window))
    )


def _token_cost(block: BlockSpec) -> int:
    """The cost of a token's projections, in query-key pairs."""
    return (block.attention.cost().per_token + block.ffn.cost().per_token) // block.attention.cost().per_pair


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

    def inputs(self, model: Model, batch: Batch, *, trains: bool = True) -> ModelInputs:
        """This rank's shard of `batch`. Only training saves activations, so only it limits the length."""
        rank = self.comm.rank
        partitions = partition_batch(batch, model.architecture, self.config, self.comm.size, limited=trains)
        stacks, fused = model.architecture.stacks, model.allow_fused_attention

        def attention(partition: SequencePartition, stack: str) -> SplitAttention:
            softcap = stacks[stack].attention_softcap
            return SplitAttention(self.comm, self.config, partition, self.ulysses_size, fused, softcap)

        def tokens(name: str, ids: Integers) -> StackInputs:
            partition, windows = partitions[name], stacks[name].windows
            local, ranges = partition.queries[rank], partition.key_ranges
            attends = {window: attention(with_window(partition, window), name) for window in set(windows)}
            return StackInputs(
                model.ids(ids[local]),
                model.ids(ranges.positions[local]),
                ranges.lengths.repeat(ranges.lengths)[local],
                by_window(attends, windows),
            )

        source = None if batch.source is None else tokens("encoder", batch.source)
        target = tokens("decoder", batch.inputs)
        if trains and batch.rows:
            self.work["tokens"] += sum(len(each.ids) for each in (source, target) if each)
            self.work["attention_pairs"] += sum(each.pairs()[rank] for each in partitions.values())
        positions = partitions["decoder"].queries[rank]
        cross = attention(partitions["cross"], "decoder") if source else None
        return ModelInputs(source, target, cross, batch, positions, batch.rows if rank == 0 else 0)
