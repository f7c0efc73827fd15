"""Pairs a corpus's files with each other, and has them indexed."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from trainkit.config.data import CorpusConfig
from trainkit.data.index import FileIndex, IndexCache
from trainkit.data.sources import local_files
from trainkit.data.workers import Workers
from trainkit.errors import UserError

logger = logging.getLogger(__name__)

# Blocks are the unit of shuffling. Small ones mix examples well; running text needs long stretches.
EXAMPLE_BLOCK_LINES = 256
RUNNING_TEXT_BLOCK_LINES = 4096

_WORTH_WORKERS_BYTES = 32 * 2**20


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


def paired_files(corpus: str, sources: list[Path], patterns: Sequence[str], kind: str) -> list[Path]:
    paths = local_files(patterns)
    if len(paths) != len(sources):
        counts = f"{len(sources)} source file(s), but {len(paths)} {kind} file(s)"
        raise UserError(f"corpus {corpus} has {counts}; files are paired in sorted order")
    _warn_of_crossed_pairs(sources, paths)
    return paths


def index_cache(config: CorpusConfig, folder: Path) -> IndexCache:
    fields = {str(role): column for role, column in config.fields.items()} if config.path else None
    lines = RUNNING_TEXT_BLOCK_LINES if config.path_txt else EXAMPLE_BLOCK_LINES
    return IndexCache(folder, lines, fields, config.on_bad_row == "skip")


def index_files(paths: list[Path], cache: IndexCache, worker_count: int) -> dict[Path, FileIndex]:
    known = {path: index for path in paths if (index := cache.lookup(path))}
    missing = list(dict.fromkeys(path for path in paths if path not in known))
    is_large = sum(path.stat().st_size for path in missing) > _WORTH_WORKERS_BYTES
    if is_large:
        logger.info("Indexing %d file(s), from %s on", len(missing), missing[0])
    with Workers(cache, min(worker_count, len(missing)) if is_large else 0) as workers:
        return known | dict(zip(missing, workers.map(IndexCache.build, missing), strict=True))
