"""Gives each rank its tokens of a micro-batch, with their positions in the whole."""

from collections import Counter
from dataclasses import dataclass, field

from trainkit.config.model import Architecture, StackConfig
from trainkit.config.splits import SequenceParallelConfig
from trainkit.model.transformer import Feed, Tokens, Transformer
from trainkit.parallel.line import Line
from trainkit.parallel.sequence.attention import SplitAttention
from trainkit.parallel.sequence.division import Division, Sight
from trainkit.parallel.sequence.strategies import Work, split
from trainkit.records import Batch, Integers


def divide(
    batch: Batch,
    architecture: Architecture,
    config: SequenceParallelConfig,
    ranks: int,
    *,
    limited: bool = True,
) -> dict[str, Division]:
    """The attention of the `decoder`, and with a source also of the `encoder`, and `cross` between them."""

    def divided(sight: Sight, stack: StackConfig, cross_sight: Sight | None = None) -> Division:
        shares = split(Work(sight, _token_cost(stack), cross_sight), ranks, config, limited=limited)
        return Division(sight, shares, shares)

    encoder, decoder = architecture.encoder, architecture.decoder
    causal = Sight(batch.target_lengths, causal=True, window=decoder.sliding_window)
    if encoder is None or batch.source_lengths is None:
        return {"decoder": divided(causal, decoder)}
    crossing = Sight(batch.target_lengths, key_lengths=batch.source_lengths)
    source = divided(Sight(batch.source_lengths, window=encoder.sliding_window), encoder)
    target = divided(causal, decoder, crossing)
    return {"encoder": source, "decoder": target, "cross": Division(crossing, target.queries, source.keys)}


def _token_cost(stack: StackConfig) -> int:
    """In query-key pairs, each of which takes two products of the heads' width."""
    return stack.block_weights() // (2 * stack.heads * stack.head_width)


def swap_size(
    architecture: Architecture, config: SequenceParallelConfig, ranks: int, tensor_ranks: int, node_ranks: int
) -> int:
    stacks = architecture.stacks.values()
    heads = [(stack.heads // tensor_ranks, stack.key_heads // tensor_ranks) for stack in stacks]
    return config.swap_size(ranks, node_ranks // tensor_ranks, heads)


@dataclass(frozen=True)
class SequenceSplit:
    """`work` counts the tokens that this rank has trained on, and the unmasked pairs of their queries."""

    line: Line
    config: SequenceParallelConfig
    swap_size: int
    work: Counter[str] = field(default_factory=Counter)

    def feed(self, model: Transformer, batch: Batch, *, trains: bool = True) -> Feed:
        """Only training keeps activations, so only there is a share's length limited."""
        rank = self.line.rank
        divisions = divide(batch, model.architecture, self.config, self.line.size, limited=trains)
        attends = {
            name: SplitAttention(self.line, self.config, each, self.swap_size, model.allow_fused_attention)
            for name, each in divisions.items()
        }

        def tokens(name: str, ids: Integers) -> Tokens:
            own = divisions[name].queries[rank]
            return Tokens(model.ids(ids[own]), model.ids(divisions[name].sight.positions[own]), attends[name])

        source = None if batch.source is None else tokens("encoder", batch.source)
        target = tokens("decoder", batch.inputs)
        if trains and batch.rows:
            self.work["tokens"] += sum(len(each.ids) for each in (source, target) if each)
            self.work["attention_pairs"] += sum(each.pairs()[rank] for each in divisions.values())
        places = divisions["decoder"].queries[rank]
        return Feed(source, target, attends.get("cross"), batch, places, batch.rows if rank == 0 else 0)
