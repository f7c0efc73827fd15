"""The training stream: corpora -> mix -> bucket -> transforms -> micro-batches -> steps."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from queue import SimpleQueue
from typing import Self

import numpy as np

from trainkit.comm import SINGLE_PROCESS, Comm, DataRank
from trainkit.config.recipe import Recipe
from trainkit.data.batching import (
    BatchRule,
    Bucket,
    all_gather_spans,
    batch_by_length,
    build_bucket,
    largest_of,
)
from trainkit.data.codec.base import TextCodec
from trainkit.data.corpus.corpora import Corpus, permutation
from trainkit.data.corpus.mix import Mix
from trainkit.data.encoding import (
    ALL_PROMPT,
    EMPTY,
    EQUAL_REPLIES,
    LOW_SCORE,
    MAX_LENGTH,
    NO_RESPONSE,
    OVERLONG,
    TOLERATED_SHARE,
    TRUNCATED,
    Drops,
    Encoder,
    EncodingRules,
)
from trainkit.data.post_training import encoder_for
from trainkit.data.workers import Workers
from trainkit.errors import UserError
from trainkit.readers.examples import BAD
from trainkit.records import Batch, Cursor, DropCounts, Integers, Step
from trainkit.seeds import derive_seed

logger = logging.getLogger(__name__)

_MAX_PREFETCH_BYTES = 256 * 2**20


@dataclass(frozen=True)
class BatchedBucket:
    """A bucket with its batches in training order, and the cursors at its two ends."""

    content: Bucket
    batches: list[Integers]
    start: Cursor
    end: Cursor


@dataclass(frozen=True)
class _MicroBatch:
    """A micro-batch's counts and the cursor after it. Only the rank that computes it builds `batch`."""

    batch: Batch | None
    tokens: int
    rows: int
    sequences: int
    scored: int
    after: Cursor
    dropped: DropCounts


class DataStream:
    """Every step's batches, as a pure function of the recipe, the data and a cursor.

    The ranks of `comm` share the tokenizing, which changes nothing in the stream.
    """

    def __init__(
        self, recipe: Recipe, corpora: Sequence[Corpus], codec: TextCodec, comm: Comm = SINGLE_PROCESS
    ) -> None:
        training = recipe.training
        self._recipe = recipe
        self._corpora = {corpus.name: corpus for corpus in corpora}
        self._codec = codec
        self._comm = comm
        self._rule = BatchRule(training.batch_size, training.batch_type, training.batch_size_multiple)
        weights = {corpus.name: corpus.config.weight for corpus in corpora}
        lengths = {corpus.name: len(corpus) for corpus in corpora}
        self._mix = Mix(
            lengths, weights, training, max(corpus.text_bytes / len(corpus) for corpus in corpora)
        )
        budget = training.batch_size if training.batch_type == "tokens" else recipe.context_length
        if budget < recipe.context_length and any(corpus.is_running_text for corpus in corpora):
            fault = f"training.batch_size holds no window of {recipe.context_length} tokens"
            raise UserError(f"{fault}; raise it, or lower context_length")
        rules = EncodingRules(
            length_limit=min(recipe.context_length, budget),
            truncates=training.overlong == "truncate",
            refuses_empty=recipe.skip_empty_level == "error",
            seed=recipe.seed,
            masks_prompts=training.masks_prompts,
            score_threshold=training.score_threshold,
        )
        self._encoder = encoder_for(codec, corpora, rules)
        self._workers = Workers(self._encoder, training.num_workers)
        self._warned: set[tuple[str, str]] = set()
        self._peeked: list[BatchedBucket] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.__exit__()

    def check_corpora(self) -> None:
        """Refuses a corpus of which nothing survives. It reads only as far as the first survivor."""
        for corpus in self._corpora.values():
            drops = Drops()
            for encoded in map(self._encoder.encode, corpus.in_order("train")):
                if len(encoded.rows):
                    break
                drops.update(encoded.drops)
            else:
                if drops.faults:
                    raise UserError(drops.faults[0])
                reasons = [f"{total} {self._explain(reason)}" for reason, total in drops.counts.items()]
                why = "; ".join(reasons) or "valid_fraction holds all of it out"
                raise UserError(
                    f"corpus {corpus.name}: no example of {corpus.describe_files()} is left: {why}"
                )

    def account_for_drops(self, cursor: Cursor) -> None:
        """Logs the drops of the cursor's bucket, and refuses many overlong ones that nobody asked for.

        That bucket is kept for the next reader.
        """
        if not (bucket := next(self.buckets(cursor), None)):
            return
        self._peeked, read = [bucket], Counter(bucket.end.read) - Counter(cursor.read)
        recipe, training, limit = self._recipe, self._recipe.training, self._encoder.rules.length_limit
        is_asked_for = (
            training.given("overlong")
            or training.context_length == limit
            or recipe.model.given("n_positions")
        )
        for name, drops in bucket.content.drops.items():
            for reason, total in drops.counts.items():
                share = f"corpus {name}: {total / read[name]:.1%} of its first {read[name]:,} examples"
                if reason == OVERLONG and total > TOLERATED_SHARE * read[name] and not is_asked_for:
                    key = "context_length" if limit == recipe.context_length else "batch_size"
                    lengths = (
                        f"{np.median(drops.lengths):,.0f} in the median, and up to {max(drops.lengths):,}"
                    )
                    hint = f"raise training.{key}, or set training.overlong to truncate or drop"
                    raise UserError(f"{share} are longer than {limit:,} tokens: {lengths}; {hint}")
                logger.info("%s are %s", share, self._explain(reason))

    def has_ended(self, cursor: Cursor) -> bool:
        return not self._mix.shares(cursor.bucket, cursor.read)

    def buckets(self, cursor: Cursor) -> Iterator[BatchedBucket]:
        """From the cursor's open bucket on, until the data ends."""
        while shares := self._mix.shares(cursor.bucket, cursor.read):
            is_peeked = self._peeked and self._peeked[0].start == cursor
            bucket = self._peeked.pop() if is_peeked else self._build_bucket(cursor, shares)
            cursor = bucket.end
            yield bucket
            del bucket  # Two buckets at once would double the stream's memory.

    def largest_batches(self, cursor: Cursor, step: int) -> list[Batch]:
        """A few micro-batches that need most memory, of those that the open bucket has for the later steps.

        That bucket is kept for the next reader, so nothing is tokenized twice.
        """
        training = self._recipe.training
        bucket = next((each for each in self.buckets(cursor) if each.batches[each.start.offset :]), None)
        if bucket is None:
            return [Batch.filler(has_source=self._codec.translates)]
        self._peeked, batches = [bucket], bucket.batches[bucket.start.offset :]
        if training.step_limit:
            batches = batches[: (training.step_limit - step) * max(training.step_sizes)] or batches
        return [bucket.content.rows.batch(each) for each in largest_of(batches, bucket.content.rows)]

    def steps(
        self,
        cursor: Cursor,
        first_number: int,
        size_at: Callable[[int], int],
        data_rank: DataRank = SINGLE_PROCESS,
    ) -> Iterator[Step]:
        """Step n is the next `size_at(n)` micro-batches. Only the data's last step may have fewer."""
        filler = Batch.filler(has_source=self._codec.translates)
        places = (place for number in count(first_number) for place in range(size_at(number)))
        slots = self._micro_batches(cursor, (place % data_rank.size == data_rank.rank for place in places))
        # Looking one ahead shows whether the data ends, and is skipped when it cannot.
        looks_ahead = self._recipe.training.passes is not None
        upcoming = list(islice(slots, int(looks_ahead)))
        for number in count(first_number):
            taken = [*upcoming, *islice(slots, size_at(number))]
            taken, upcoming = taken[: size_at(number)], taken[size_at(number) :]
            if not taken:
                return
            indices = range(data_rank.rank, -(-len(taken) // data_rank.size) * data_rank.size, data_rank.size)
            local = [slot.batch for slot in taken if slot.batch]
            yield Step(
                number,
                local + [filler] * (len(indices) - len(local)),
                indices,
                sum(slot.tokens for slot in taken),
                sum(slot.rows for slot in taken),
                taken[-1].after,
                taken[-1].dropped,
                ends_data=looks_ahead and not upcoming,
                sequences=sum(slot.sequences for slot in taken),
                scored=sum(slot.scored for slot in taken),
            )

    def _micro_batches(self, cursor: Cursor, is_local: Iterator[bool]) -> Iterator[_MicroBatch]:
        for bucket in self.buckets(cursor):
            rows = bucket.content.rows
            for offset, indices in enumerate(bucket.batches[bucket.start.offset :], bucket.start.offset + 1):
                after = bucket.end if offset == len(bucket.batches) else replace(bucket.start, offset=offset)
                batch = rows.batch(indices) if next(is_local) else None
                sequences = int(rows.sequences.lengths[indices].sum())
                counts = (
                    rows.supervised_tokens(indices),
                    len(indices),
                    sequences,
                    rows.scored_sequences(indices),
                )
                yield _MicroBatch(batch, *counts, after, bucket.end.dropped)
            del bucket, rows

    def _build_bucket(self, cursor: Cursor, shares: dict[str, int]) -> BatchedBucket:
        seed, read, dropped = self._recipe.seed, Counter(cursor.read), dict(cursor.dropped)
        spans = (
            span
            for name, share in shares.items()
            if share
            for span in self._corpora[name].shuffled(read[name], read[name] + share, seed)
        )
        encoded = all_gather_spans(self._workers.map(Encoder.encode, self._comm.share(spans)), self._comm)
        first_line = derive_seed(seed, "windows", cursor.bucket)
        bucket = build_bucket(encoded, self._corpora, self._recipe.context_length, self._codec, first_line)
        for name, drops in bucket.drops.items():
            self._encoder.check_bad_rows(name, drops)
            if drops.counts:
                dropped[name] = dict(Counter(dropped.get(name, {})) + drops.counts)
        self._warn_once(bucket)
        rows = bucket.rows
        ties = permutation(len(rows), seed, "ties", cursor.bucket)
        batches = batch_by_length(rows.source.lengths, rows.labels.lengths, self._rule, ties)
        batches = [batches[index] for index in permutation(len(batches), seed, "batches", cursor.bucket)]
        end = Cursor(cursor.bucket + 1, 0, dict(read + Counter(shares)), dropped)
        return BatchedBucket(bucket, batches, cursor, end)

    def _warn_once(self, bucket: Bucket) -> None:
        """Warns once for each corpus and reason that text is lost, with the first case."""
        for where, warning in bucket.unknown_warnings(self._codec):
            if (where, "unknown") not in self._warned:
                self._warned.add((where, "unknown"))
                logger.warning("%s: %s", where, warning)
        for name, drops in bucket.drops.items():
            for reason, where in drops.firsts.items():
                is_silenced = reason == EMPTY and self._recipe.skip_empty_level == "silent"
                if not is_silenced and (name, reason) not in self._warned:
                    self._warned.add((name, reason))
                    where = drops.faults[0] if reason == BAD else where
                    logger.warning("%s: this example, and any like it, is %s", where, self._explain(reason))

    def _explain(self, reason: str) -> str:
        limit = f"{self._encoder.rules.length_limit} tokens (training.context_length, or the token budget)"
        threshold = self._encoder.rules.score_threshold
        explanations = {
            BAD: "dropped as a bad row (on_bad_row)",
            EMPTY: "dropped for an empty line",
            EQUAL_REPLIES: "dropped, as its two replies have the same tokens",
            LOW_SCORE: f"dropped for a score below {threshold} (training.score_threshold)",
            OVERLONG: f"dropped as longer than {limit}",
            TRUNCATED: f"truncated to {limit}",
            NO_RESPONSE: "dropped, as it matches none of the response_patterns",
            MAX_LENGTH: "truncated to huggingface_tokenize's max_length",
            ALL_PROMPT: "dropped, as the length limit would leave nothing of its reply",
        }
        return explanations.get(reason, f"dropped by {reason}")


def prefetched(steps: Iterator[Step], micro_batches: int) -> Generator[Step, None, None]:
    """The same steps, from a thread that keeps about `micro_batches` ready, within `_MAX_PREFETCH_BYTES`.

    Each step carries its cursor, so prefetching changes nothing that a checkpoint stores. The thread is a
    daemon, unlike an executor's, so that a rank can exit while it is blocked in an all-gather.
    """
    ready: SimpleQueue[Step | BaseException | None] = SimpleQueue()
    taken, closed = threading.Semaphore(0), threading.Event()

    def produce() -> None:
        sizes: deque[tuple[int, int]] = deque()
        batches = size = 0
        try:
            for step in steps:
                sizes.append((len(step.batches), sum(map(_batch_bytes, step.batches))))
                batches, size = batches + sizes[-1][0], size + sizes[-1][1]
                ready.put(step)
                while (batches >= micro_batches or size >= _MAX_PREFETCH_BYTES) and not closed.is_set():
                    taken.acquire()
                    oldest = sizes.popleft()
                    batches, size = batches - oldest[0], size - oldest[1]
                if closed.is_set():
                    return
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    threading.Thread(target=produce, name="trainkit-prefetch", daemon=True).start()
    try:
        while (item := ready.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            taken.release()
            yield item
    finally:
        closed.set()
        taken.release()


def _batch_bytes(batch: Batch) -> int:
    return 2 * batch.labels.nbytes + (0 if batch.source is None else batch.source.nbytes)
