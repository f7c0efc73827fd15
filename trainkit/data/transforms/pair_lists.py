"""The termbase, tag dictionary and translation memory of a recipe or of a saved model."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from pydantic import TypeAdapter, ValidationError

from trainkit.config.sections.augmentations import FuzzyMatchConfig
from trainkit.config.sections.transforms import PAIR_FILES, TransformsConfig
from trainkit.errors import UserError
from trainkit.readers.pairs import Pair, read_pairs
from trainkit.storage import read_json, write_text


@dataclass(frozen=True, eq=False)
class PairList:
    """Texts with their translations. It is hashed by identity, so that pipelines can share its index."""

    pairs: Sequence[Pair]

    @classmethod
    def read(cls, path: Path, options: object) -> "PairList":
        """Reads a user's file, for the transform that has those `options`."""
        if not isinstance(options, FuzzyMatchConfig):
            return cls(read_pairs(path))
        shortest, longest = options.fuzzymatch_min_length, options.fuzzymatch_max_length
        # Only between double quotes does YAML read \t as a tab.
        pairs = read_pairs(path, options.tm_delimiter.replace("\\t", "\t"))
        if not any(shortest <= len(source) <= longest for source, _ in pairs):
            hint = "check fuzzymatch_min_length and fuzzymatch_max_length"
            raise UserError(f"{path}: has no source of {shortest} to {longest} characters; {hint}")
        return cls(pairs)

    @property
    def serialized(self) -> str:
        return json.dumps(self.pairs, ensure_ascii=False)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.serialized.encode()).hexdigest()[:16]


PairLists: TypeAlias = Mapping[str, PairList]
"""By the name of the transform."""


def read_pair_lists(names: Iterable[str], options: TransformsConfig, inherited: PairLists) -> PairLists:
    """Those that the transforms need. One whose file is not named is taken from `inherited`."""
    lists = {}
    for name in sorted(PAIR_FILES.keys() & names):
        if path := getattr(options.of(name), PAIR_FILES[name]):
            lists[name] = PairList.read(Path(path), options.of(name))
        elif name in inherited:
            lists[name] = inherited[name]
        else:
            hint = "name a file with a text, a tab and its translation on each line"
            raise UserError(f"transforms_configs.{name}.{PAIR_FILES[name]}: is missing; {hint}")
    return lists


def save_pair_lists(folder: Path, names: Iterable[str], lists: PairLists) -> None:
    for name in PAIR_FILES.keys() & names:
        write_text(folder / f"{name}.json", lists[name].serialized)


def load_pair_lists(folder: Path, names: Iterable[str]) -> PairLists:
    """Undoes `save_pair_lists`."""
    lists = {}
    for name in PAIR_FILES.keys() & names:
        path = folder / f"{name}.json"
        try:
            lists[name] = PairList(TypeAdapter(list[Pair]).validate_python(read_json(path)))
        except ValidationError as error:
            raise UserError(f"{path}: must list pairs of texts; copy the file again") from error
    return lists
