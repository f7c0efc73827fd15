"""A corpus: any number of indexed files, seen as one run of numbered records."""

import hashlib
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from trainkit.config.recipe import Recipe
from trainkit.config.sections.data import CorpusConfig, is_validation
from trainkit.config.sections.tokenizers import Side
from trainkit.config.sections.transforms import DOCIFY, tokenizers_among
from trainkit.data.corpus.index import FileIndex, IndexCache, cache_folder, trim_blank_ends
from trainkit.data.corpus.sources import local_files
from trainkit.data.corpus.span import UNITS, Span, check_scores
from trainkit.data.workers import Workers
from trainkit.errors import UserError
from trainkit.readers.examples import BAD, first_unread_columns
from trainkit.records import Answer, Booleans, Integers, Reading
from trainkit.seeds import derive_seed

logger = logging.getLogger(__name__)

# Blocks are the unit of shuffling. Small ones mix examples well; running text needs long stretches.
EXAMPLE_BLOCK_LINES = 256
RUNNING_TEXT_BLOCK_LINES = 4096

_WORTH_WORKERS_BYTES = 32 * 2**20

Part = Literal["train", "valid"]
CorpusKind = Literal["lines", "pairs", "running text", "documents", "prompts", "conversations"]

# By the key that distinguishes a table's example from those further down.
_TABLE_LAYOUTS: dict[str, CorpusKind] = {
    "messages": "conversations",
    "prompt": "prompts",
    "text": "documents",
    "tgt": "pairs",
    "src": "lines",
}


@dataclass(frozen=True)
class Prompting:
    """For prompts to sample from: the `system` turn of those without one, and the `answer` each needs."""

    system: str | None = None
    answer: Answer | None = None


class Corpus:
    """Indexed files as one sequence of records. It holds a few numbers for each block, and no text."""

    def __init__(
        self,
        name: str,
        config: CorpusConfig,
        transforms: Sequence[str],
        files: Mapping[Side, list[FileIndex]],
        scores: Sequence[FileIndex] = (),
        reading: Reading = "supervised",
    ) -> None:
        self.name = name
        self.reading = reading
        self.prompting = Prompting()
        self.config = config
        self.transforms = transforms
        self._files = files
        self._scores = scores
        self._last_order: dict[tuple[int, int], tuple[Integers, Integers]] = {}
        _check_lengths(
            files["src"], files.get("tgt", ()), "the two sides of a corpus must match line for line"
        )
        _check_lengths(files["src"], scores, "path_sco needs one score for each example")
        self._block_lines = files["src"][0].block_lines
        file_lines = np.array([index.lines for index in files["src"]])
        self._first_records = np.cumsum([0, *file_lines])
        self._first_blocks = np.cumsum([0, *-(-file_lines // self._block_lines)])
        self._block_sizes = np.full(self._first_blocks[-1], self._block_lines, dtype=np.int32)
        filled = file_lines > 0
        self._block_sizes[self._first_blocks[1:][filled] - 1] = (
            file_lines[filled] - 1
        ) % self._block_lines + 1
        if not len(self):
            raise UserError(f"corpus {name}: {self.describe_files()} holds no lines")
        layout = self._layout()
        self.layout: CorpusKind = "prompts" if (layout, reading) == ("lines", "prompts") else layout

    def _layout(self) -> CorpusKind:
        if not self.config.path:
            return "running text" if self.config.path_txt else "pairs" if self.config.path_tgt else "lines"
        layouts: dict[CorpusKind, Path] = {}
        for index in (each for each in self._files["src"] if each.lines):
            texts = (
                text for block in range(len(index.checksums)) for text in index.extent(block).read().texts
            )
            first = next(each for each in map(json.loads, texts) if BAD not in each)
            layouts.setdefault(next(each for key, each in _TABLE_LAYOUTS.items() if key in first), index.path)
        if len(layouts) > 1:
            kinds = ", but ".join(f"{path} holds {layout}" for layout, path in layouts.items())
            raise UserError(f"corpus {self.name}: {kinds}; make them two corpora")
        return next(iter(layouts))

    def __len__(self) -> int:
        return int(self._first_records[-1])

    @property
    def is_running_text(self) -> bool:
        """Whether it is packed into windows."""
        return self.layout in ("running text", "documents")

    @property
    def joins_lines(self) -> bool:
        """Whether `docify` acts on it."""
        has_lines = self.layout in ("lines", "pairs", "prompts") and self.reading in ("supervised", "replies")
        return has_lines and DOCIFY in self.transforms

    @property
    def fasta_files(self) -> list[Path]:
        return [index.path for indexes in self._files.values() for index in indexes if index.kind == "fasta"]

    @property
    def text_bytes(self) -> int:
        return sum(index.text_bytes for indexes in self._files.values() for index in indexes)

    @property
    def file_count(self) -> int:
        return sum(map(len, self._files.values()))

    @property
    def fingerprint(self) -> str:
        parts = [index.fingerprint for indexes in (*self._files.values(), self._scores) for index in indexes]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    def describe_files(self) -> str:
        more = len(self._files["src"]) - 1
        firsts = " and ".join(str(indexes[0].path) for indexes in self._files.values())
        return f"{firsts} (with {more} more)" if more else firsts

    def shuffled(self, start: int, stop: int, seed: int) -> Iterator[Span]:
        """The training records at places `start` to `stop` of the endless run of shuffled epochs."""
        for epoch in range(start // len(self), -(-stop // len(self))):
            order, ends = self._block_order(seed, epoch)
            for place in range(int(np.searchsorted(ends, start, side="right")), len(order)):
                block = int(order[place])
                size = int(self._block_sizes[block])
                begin = int(ends[place]) - size
                if begin >= stop:
                    break
                in_order = self.layout == "running text"
                rows = np.arange(size) if in_order else permutation(size, seed, self.name, epoch, block)
                yield self._span(block, epoch, rows[max(start - begin, 0) : stop - begin], "train")

    def _block_order(self, seed: int, epoch: int) -> tuple[Integers, Integers]:
        """An epoch's blocks, and the place at which each ends. The last is kept: many buckets share it."""
        if (seed, epoch) not in self._last_order:
            order = permutation(len(self._block_sizes), seed, "blocks", self.name, epoch)
            ends = epoch * len(self) + np.cumsum(self._block_sizes[order], dtype=np.int64)
            self._last_order = {(seed, epoch): (order, ends)}
        return self._last_order[seed, epoch]

    def in_order(self, part: Part) -> Iterator[Span]:
        for block, size in enumerate(self._block_sizes.tolist()):
            if len((span := self._span(block, 0, np.arange(size), part)).rows):
                yield span

    def _span(self, block: int, epoch: int, rows: Integers, part: Part) -> Span:
        file = int(np.searchsorted(self._first_blocks, block, side="right")) - 1
        local_block = block - int(self._first_blocks[file])
        first_record = int(self._first_records[file]) + local_block * self._block_lines
        rows, neighbours = self._of_part(rows, first_record, part), None
        if self.joins_lines:
            neighbours = self._of_part(np.arange(self._block_sizes[block]), first_record, part)
        extents = {side: indexes[file].extent(local_block) for side, indexes in self._files.items()}
        scores = self._scores[file].extent(local_block) if self._scores else None
        lines = self._files["src"][file].lines
        return Span(self.name, epoch, extents, first_record, lines, rows, scores, neighbours)

    def _of_part(self, rows: Integers, first_record: int, part: Part) -> Integers:
        if not self.config.valid_fraction:
            return rows
        return rows[self._held_out(first_record + rows) == (part == "valid")]

    def _held_out(self, records: Integers) -> Booleans:
        """Evenly spread, so that a sorted corpus is sampled fairly. Connected text gives up its end."""
        total = len(self)
        count = max(1, math.floor(self.config.valid_fraction * total + 0.5))
        if self.layout == "running text" or DOCIFY in self.transforms:
            return records >= total - count
        return (records + 1) * count // total > records * count // total


@dataclass(frozen=True)
class Corpora:
    """A recipe's corpora. One with `valid_fraction` is in both lists."""

    training: list[Corpus]
    validation: list[Corpus]

    @classmethod
    def open(cls, recipe: Recipe) -> "Corpora":
        folder, workers = cache_folder(recipe.cache_dir), recipe.training.num_workers
        corpora, problems = [], []
        for name, config in recipe.data.items():
            try:
                transforms, reading = recipe.acting_transforms(config), recipe.objective.needs.reading
                corpora.append(open_corpus(name, config, transforms, folder, workers, reading))
            except UserError as error:
                problems.append(str(error))
        if problems:
            raise UserError("\n".join(problems))
        return cls(
            [each for each in corpora if not is_validation(each.name)],
            [each for each in corpora if is_validation(each.name) or each.config.valid_fraction],
        )

    @property
    def primary_valid(self) -> Corpus | None:
        """The validation set that picks the best step: `valid`, or else the first."""
        return min(self.validation, key=lambda corpus: corpus.name != "valid", default=None)


def _check_lengths(sources: Sequence[FileIndex], others: Sequence[FileIndex], rule: str) -> None:
    for source, target in zip(sources, others or sources, strict=True):
        if source.lines != target.lines:
            unit, other_unit = UNITS[source.kind], UNITS[target.kind]
            counts = f"{source.path} has {source.lines} {unit}s, but {target.path} has {target.lines}"
            counts += f" {other_unit}s" if other_unit != unit else ""
            raise UserError(f"{counts}; {rule}")


def warn_of_unsplit_fasta(name: str, transforms: Sequence[str]) -> None:
    if not tokenizers_among(transforms):
        hint = "train with `transforms: [characters]` or `[sentencepiece]`"
        logger.warning("%s: with no tokenizer, each FASTA record is one giant word; %s", name, hint)


def open_corpus(
    name: str,
    config: CorpusConfig,
    transforms: Sequence[str],
    folder: Path,
    worker_count: int = 0,
    reading: Reading = "supervised",
) -> Corpus:
    paths: dict[Side, list[Path]] = {
        "src": local_files(config.path or config.path_txt or config.path_src or [])
    }
    if config.path_tgt:
        paths["tgt"] = _paired_files(name, paths["src"], config.path_tgt, "target")
    score_paths = _paired_files(name, paths["src"], config.path_sco, "score") if config.path_sco else []
    known = _index_files(
        [path for side in paths.values() for path in side],
        _index_cache(config, folder, reading),
        worker_count,
    )
    scores = _index_files(score_paths, IndexCache(folder, EXAMPLE_BLOCK_LINES), worker_count)
    columns = [[known[path] for path in files] for files in paths.values()]
    columns += [[scores[path] for path in score_paths]] if score_paths else []
    columns = [list(files) for files in zip(*map(trim_blank_ends, zip(*columns, strict=True)), strict=True)]
    score_files = columns.pop() if score_paths else []
    for index in score_files:
        check_scores(index, folder)
    corpus = Corpus(name, config, transforms, dict(zip(paths, columns, strict=True)), score_files, reading)
    is_detected = config.path and not config.fields and reading in ("supervised", "replies")
    if is_detected and (unread := first_unread_columns(paths["src"][0])):
        logger.info("corpus %s: these columns are not read: %s", name, ", ".join(unread))
    if corpus.fasta_files:
        warn_of_unsplit_fasta(str(corpus.fasta_files[0]), transforms)
    return corpus


def index_part(recipe: Recipe, part: int, parts: int) -> None:
    """Indexes one of `parts` parts of the files, so that processes with one cache can divide the work."""
    for config in recipe.data.values():
        with suppress(UserError):  # `Corpora.open` meets it again, and lists it with the others.
            texts = (patterns for key, patterns in config.paths.items() if key != "path_sco")
            files = [path for patterns in texts for path in local_files(patterns)]
            cache = _index_cache(config, cache_folder(recipe.cache_dir), recipe.objective.needs.reading)
            _index_files(files[part::parts], cache, recipe.training.num_workers)


def permutation(count: int, *seed: int | str) -> Integers:
    """A seeded shuffle that is the same in every release of numpy."""
    # numpy promises a fixed stream for its bit generators, but not for the methods built on them.
    return np.argsort(np.random.PCG64(derive_seed(*seed)).random_raw(count), kind="stable")


def _warn_of_crossed_pairs(sources: list[Path], targets: list[Path]) -> None:
    """Files whose names match but for each side's common ending are most likely meant for each other."""

    def stems(paths: list[Path]) -> list[str]:
        ending = len(os.path.commonprefix([path.name[::-1] for path in paths]))  # noqa: RUF071
        return [path.name[: len(path.name) - ending] for path in paths]

    target_stems = stems(targets)
    namesakes = dict(zip(target_stems, targets, strict=True))
    for source, target, stem, paired in zip(sources, targets, stems(sources), target_stems, strict=True):
        if stem != paired and stem in namesakes:
            logger.warning(
                "%s is paired with %s, not with %s; check both lists", source, target, namesakes[stem]
            )
            return


def _paired_files(corpus: str, sources: list[Path], patterns: Sequence[str], kind: str) -> list[Path]:
    paths = local_files(patterns)
    if len(paths) != len(sources):
        counts = f"{len(sources)} source file(s), but {len(paths)} {kind} file(s)"
        raise UserError(f"corpus {corpus} has {counts}; files are paired in sorted order")
    _warn_of_crossed_pairs(sources, paths)
    return paths


def _index_cache(config: CorpusConfig, folder: Path, reading: Reading) -> IndexCache:
    fields = {str(role): column for role, column in config.fields.items()} if config.path else None
    lines = RUNNING_TEXT_BLOCK_LINES if config.path_txt else EXAMPLE_BLOCK_LINES
    return IndexCache(folder, lines, fields, config.on_bad_row == "skip", reading)


def _index_files(paths: list[Path], cache: IndexCache, worker_count: int) -> dict[Path, FileIndex]:
    known = {path: index for path in paths if (index := cache.lookup(path))}
    missing = list(dict.fromkeys(path for path in paths if path not in known))
    is_large = sum(path.stat().st_size for path in missing) > _WORTH_WORKERS_BYTES
    if is_large:
        logger.info("Indexing %d file(s), from %s on", len(missing), missing[0])
    with Workers(cache, min(worker_count, len(missing)) if is_large else 0) as workers:
        return known | dict(zip(missing, workers.map(IndexCache.build, missing), strict=True))
