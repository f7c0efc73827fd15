"""Reads the corpora twice: to find the repeats, and then to judge and write each example."""

import json
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO
from urllib.parse import quote

from trainkit.config.sections.tokenizers import Side
from trainkit.data.corpus.corpora import Corpus
from trainkit.data.corpus.span import Span
from trainkit.errors import UserError
from trainkit.filtering.alignment import AlignmentJudge
from trainkit.filtering.duplicates import Repeats, fingerprint
from trainkit.filtering.languages import is_foreign, usual_languages
from trainkit.filtering.numbers import numbers_differ
from trainkit.readers.words import NEWLINE, is_blank

if TYPE_CHECKING:
    from trainkit.generation.pair_scores import PairScorer

logger = logging.getLogger(__name__)

RULES = ("empty", "leak", "duplicate", "language", "numbers", "misaligned")
"""In the order in which they are tried. An example counts under the first that it breaks."""
DROPPED_FILE = "dropped.jsonl"
_BAD_ROW = "bad_row"
_SAMPLED, _AT_ONCE, _SHOWN = 2048, 4096, 5
_PROGRESS_EXAMPLES = 2**20


class _Example(NamedTuple):
    texts: dict[Side, str]
    where: str
    score: float | None
    fault: str | None


def _examples(spans: Iterable[Span]) -> Iterator[_Example]:
    for span in spans:
        for record in span.records():
            texts = {
                side: each.replace("\r\n", "\n").replace("\n", NEWLINE) for side, each in record.texts.items()
            }
            yield _Example(texts, span.where(record), record.score, record.fault)


def held_out_fingerprints(corpora: Sequence[Corpus], lines: Iterable[str]) -> set[int]:
    """Of each side of each example of the validation corpora, and of other lines."""
    texts = (
        text
        for corpus in corpora
        for each in _examples(corpus.in_order("valid"))
        for text in each.texts.values()
    )
    return {fingerprint([each]) for source in (texts, lines) for each in source if not is_blank(each)}


@dataclass(frozen=True)
class Cleaner:
    """`languages` are those that the user has named, by side. `scorer_for` gives None without a model."""

    rules: Collection[str]
    held_out: Collection[int]
    languages: Mapping[Side, Sequence[str]]
    scorer_for: "Callable[[Corpus], PairScorer | None]"
    least_gain: float

    def write(self, corpora: Sequence[Corpus], folder: Path) -> dict[str, Any]:
        """Returns the report of each corpus."""
        judges = {each.name: self._judges(each) for each in corpora}  # What can be refused comes first.
        repeats = Repeats(self._fingerprints(corpora) if "duplicate" in self.rules else (), folder)
        numbers = count()

        def is_repeat() -> bool:
            return "duplicate" in self.rules and next(numbers) in repeats

        with (folder / DROPPED_FILE).open("w", encoding="utf-8") as dropped:
            return {
                each.name: self._clean(each, *judges[each.name], is_repeat, folder, dropped)
                for each in corpora
            }

    def _fingerprints(self, corpora: Sequence[Corpus]) -> Iterator[int]:
        for corpus in corpora:
            logger.info("Looking for duplicates in corpus %s", corpus.name)
            # Under another tag or language, the same text is another example.
            keys = corpus.config.model_dump(include={"src_prefix", "tgt_prefix", "src_lang", "tgt_lang"})
            mark = " ".join(map(str, keys.values())).encode().hex()
            yield from (
                fingerprint([mark, *each.texts.values()]) for each in _examples(corpus.in_order("train"))
            )

    def _judges(self, corpus: Corpus) -> tuple[dict[Side, Sequence[str]], AlignmentJudge | None]:
        spans = corpus.shuffled(0, min(len(corpus), _SAMPLED), seed=0)
        sample = [
            each.texts
            for each in _examples(spans)
            if not (each.fault or any(map(is_blank, each.texts.values())))
        ]
        languages = {}
        for side in _sides(corpus) if "language" in self.rules else ():
            languages[side] = self.languages.get(side) or usual_languages([each[side] for each in sample])
            if not languages[side]:
                hint = f"name it with --{side}-lang"
                logger.warning(
                    "corpus %s: %s has no usual language, so none is checked; %s", corpus.name, side, hint
                )
        if corpus.layout != "pairs" or not (scorer := self.scorer_for(corpus)):
            return languages, None
        pairs = [(each["src"], each["tgt"]) for each in sample]
        return languages, AlignmentJudge(scorer, pairs, self.least_gain, corpus.name)

    def _broken_rule(
        self, example: _Example, languages: Mapping[Side, Sequence[str]], is_repeat: bool
    ) -> str | None:
        texts, rules = example.texts, self.rules
        if example.fault:
            return _BAD_ROW
        if "empty" in rules and any(map(is_blank, texts.values())):
            return "empty"
        if self.held_out and any(fingerprint([each]) in self.held_out for each in texts.values()):
            return "leak"
        if is_repeat:
            return "duplicate"
        if any(is_foreign(texts[side], codes) for side, codes in languages.items()):
            return "language"
        return (
            "numbers" if "numbers" in rules and len(texts) == 2 and numbers_differ(*texts.values()) else None
        )

    def _clean(
        self,
        corpus: Corpus,
        languages: dict[Side, Sequence[str]],
        judge: AlignmentJudge | None,
        is_repeat: Callable[[], bool],
        folder: Path,
        dropped: TextIO,
    ) -> dict[str, Any]:
        logger.info("Filtering corpus %s", corpus.name)
        kinds = [*_sides(corpus), *["sco"] * corpus.config.has_scores]
        names = {kind: f"{quote(corpus.name, safe='')}.{kind}" for kind in kinds}
        applied = [each for each in RULES if each in self.rules and (each != "misaligned" or judge)]
        rules: dict[str, dict[str, Any]] = {each: {"dropped": 0, "examples": []} for each in applied}
        examples, read, kept = _examples(corpus.in_order("train")), 0, 0
        with ExitStack() as stack:
            files = {
                kind: stack.enter_context((folder / each).open("w", encoding="utf-8", newline="\n"))
                for kind, each in names.items()
            }
            while some := list(islice(examples, _AT_ONCE)):
                verdicts = [self._broken_rule(each, languages, is_repeat()) for each in some]
                if judge:
                    left = [place for place, rule in enumerate(verdicts) if not rule]
                    wrong = judge.misaligned(
                        [(some[each].texts["src"], some[each].texts["tgt"]) for each in left]
                    )
                    for place, is_wrong in zip(left, wrong, strict=True):
                        verdicts[place] = "misaligned" if is_wrong else None
                for example, rule in zip(some, verdicts, strict=True):
                    if rule is None:
                        values = {
                            **{str(side): each for side, each in example.texts.items()},
                            "sco": example.score,
                        }
                        for kind, file in files.items():
                            file.write(f"{values[kind]}\n")
                        continue
                    content: Any = {"fault": example.fault} if example.fault else example.texts
                    shown = {"where": example.where, **content}
                    dropped.write(
                        json.dumps({"corpus": corpus.name, "rule": rule, **shown}, ensure_ascii=False) + "\n"
                    )
                    tally = rules.setdefault(rule, {"dropped": 0, "examples": []})
                    tally["dropped"] += 1
                    tally["examples"] += [shown] * (tally["dropped"] <= _SHOWN)
                read, kept = read + len(some), kept + verdicts.count(None)
                if read % _PROGRESS_EXAMPLES == 0:
                    logger.info("%s of %s examples", f"{read:,}", f"{len(corpus):,}")
        if not kept:
            counts = ", ".join(
                f"{rule} {each['dropped']:,}" for rule, each in rules.items() if each["dropped"]
            )
            raise UserError(
                f"nothing of corpus {corpus.name} would be left ({counts}); --skip leaves a rule out"
            )
        if 2 * kept < read:
            logger.warning("Over half of corpus %s is dropped; see %s", corpus.name, DROPPED_FILE)
        alignment = {"usual_gain": judge.usual_gain, "unjudged": judge.unjudged} if judge else {}
        return {
            "read": read,
            "kept": kept,
            "files": names,
            "languages": languages,
            "rules": rules,
            **alignment,
        }


def _sides(corpus: Corpus) -> tuple[Side, ...]:
    return ("src", "tgt") if corpus.layout == "pairs" else ("src",)
