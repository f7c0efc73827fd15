"""The transforms that look an example up in a list of pairs: terminology, inline tags and fuzzy matches."""

import re
from collections.abc import Iterable
from functools import lru_cache
from random import Random

from trainkit.config.sections.augmentations import FuzzyMatchConfig, InlineTagsConfig, TerminologyConfig
from trainkit.config.sections.tokenizers import SIDES, Side
from trainkit.data.transforms.base import Annotator, Texts, TextTransform, TransformContext
from trainkit.data.transforms.pair_lists import PairList
from trainkit.data.transforms.phrases import HIDDEN, Match, Phrases, count_words, leftmost_longest, lemmatizer
from trainkit.errors import UserError
from trainkit.readers.pairs import tidy

_PAIRED_SHARE = 0.75


@lru_cache(maxsize=4)  # Each corpus has a separate pipeline, and all need the same indexes.
def _phrases(listed: PairList, side: Side, language: str | None) -> Phrases:
    return Phrases((pair[SIDES.index(side)] for pair in listed.pairs), language)


def _additions(context: TransformContext, delimiter: str) -> re.Pattern[str]:
    """Matches what is no part of the source's own text: markers, annotated terms and a fuzzy match."""
    first, _, last = map(re.escape, context.options_of("terminology").markers)
    tails = (f"{re.escape(each)}.*" for each in (delimiter, context.options_of("fuzzymatch").fuzzy_token))
    return re.compile("|".join([*tails, f"{first}.*?{last}", *map(re.escape, context.all_markers)]))


def _own_text(source: str, additions: re.Pattern[str]) -> str:
    return additions.sub(lambda found: HIDDEN * len(found[0]), source)


def _wrapped(text: str, wraps: Iterable[tuple[Match, str, str]]) -> str:
    """Puts one text before each match, and another after it."""
    for match, before, after in sorted(wraps, reverse=True):
        text = f"{text[: match.start]}{before}{text[match.start : match.end]}{after}{text[match.end :]}"
    return text


class Terminology(Annotator):
    """Training annotates some of the terms whose translation the target has, so the model can trust them."""

    options: TerminologyConfig

    def __init__(self, options: TerminologyConfig, context: TransformContext) -> None:
        super().__init__(options)
        self._lists = context.pair_lists
        self._additions = _additions(context, options.term_source_delimiter)
        if language := options.language("src"):
            lemmatizer(language)

    def _matches(self, text: str, side: Side) -> Iterable[Match]:
        return _phrases(self._lists["terminology"], side, self.options.language(side)).every(text)

    def apply(self, example: Texts, random: Random) -> Texts:
        if random.random() >= self.options.term_corpus_ratio:
            return example
        source = _own_text(example["src"], self._additions)
        matches = self._matches(source, "src")
        if "tgt" in example:
            used = {entry for match in self._matches(example["tgt"], "tgt") for entry in match.entries}
            matches = [
                match._replace(entries=entries)
                for match in matches
                if (entries := [each for each in match.entries if each in used])
            ]
        terms = leftmost_longest(matches)
        most = max(1, int(count_words(source.replace(HIDDEN, " ")) * self.options.term_example_ratio))
        return self._with_terms(example, random.sample(terms, min(most, len(terms))))

    def annotate(self, example: Texts) -> Texts:
        matches = self._matches(_own_text(example["src"], self._additions), "src")
        return self._with_terms(example, leftmost_longest(matches))

    def _with_terms(self, example: Texts, terms: list[Match]) -> Texts:
        (first, middle, last), pairs = self.options.markers, self._lists["terminology"].pairs
        wraps = ((each, f"{first} ", f" {middle} {pairs[each.entries[0]][1]} {last}") for each in terms)
        return example | {"src": _wrapped(example["src"], wraps)}


class InlineTags(TextTransform):
    is_random = True
    options: InlineTagsConfig

    def __init__(self, options: InlineTagsConfig, context: TransformContext) -> None:
        super().__init__(options)
        self._lists = context.pair_lists
        self._additions = _additions(context, options.src_delimiter)
        self._tag = re.compile("|".join(map(re.escape, options.markers)))

    def apply(self, example: Texts, random: Random) -> Texts:
        options = self.options
        # Real tags would share their numbers with new ones.
        if random.random() >= options.tags_corpus_ratio or any(map(self._tag.search, example.values())):
            return example
        aligned = self._aligned(example)
        chosen = sorted(random.sample(aligned, min(options.max_tags, len(aligned))))
        # Numbers run on through a real document, so a sentence's first is often above 1.
        numbers = range(1, options.max_tags + 1)
        paired, isolated = random.choices(numbers, weights=numbers[::-1], k=2)
        wraps: dict[Side, list[tuple[Match, str, str]]] = {"src": [], "tgt": []}
        for matches in chosen:
            if random.random() < _PAIRED_SHARE:
                forms, number, paired = (options.paired_stag, f" {options.paired_etag}"), paired, paired + 1
            else:
                forms, number, isolated = (options.isolated_tag, ""), isolated, isolated + 1
            before, after = (form.replace("#", str(number)) for form in forms)
            for side, match in zip(SIDES, matches, strict=True):
                wraps[side].append((match, f"{before} ", after))
        return {side: _wrapped(text, wraps[side]) for side, text in example.items()}

    def _aligned(self, example: Texts) -> list[tuple[Match, Match]]:
        """Phrases with their translations. Repeats of one are paired in order, if both sides have as many."""
        texts: Texts = {"src": _own_text(example["src"], self._additions), "tgt": example.get("tgt", "")}
        places: dict[Side, dict[int, list[Match]]] = {"src": {}, "tgt": {}}
        for side, text in texts.items():
            for match in _phrases(self._lists["inlinetags"], side, None).every(text):
                for entry in match.entries:
                    places[side].setdefault(entry, []).append(match)
        candidates = [
            pair
            for entry, sources in places["src"].items()
            if len(targets := places["tgt"].get(entry, [])) == len(sources)
            for pair in zip(sources, targets, strict=True)
        ]
        aligned: list[tuple[Match, Match]] = []
        for source, target in sorted(candidates, key=lambda pair: (pair[0].start, -pair[0].end)):
            is_free = all(target.end <= each.start or each.end <= target.start for _, each in aligned)
            if is_free and (not aligned or source.start >= aligned[-1][0].end):
                aligned.append((source, target))
        return aligned


@lru_cache(maxsize=2)
def _memory(listed: PairList, shortest: int, longest: int) -> tuple[list[str], list[str]]:
    """The distinct sources of those lengths, and the first translation of each."""
    firsts: dict[str, str] = {}
    for source, target in listed.pairs:
        if shortest <= len(source) <= longest:
            firsts.setdefault(source, target)
    return list(firsts), list(firsts.values())


class FuzzyMatch(Annotator):
    """Similarity is 200 x the longest common subsequence of two texts' characters / their total length."""

    options: FuzzyMatchConfig

    def __init__(self, options: FuzzyMatchConfig, context: TransformContext) -> None:
        try:
            from rapidfuzz import fuzz, process
        except ImportError as error:
            hint = "install trainkit's `fuzzy` extra (`pip install rapidfuzz`)"
            raise UserError(f"the transform fuzzymatch needs rapidfuzz; {hint}") from error
        super().__init__(options)
        self._context = context
        self._extract, self._similarity = process.extract, fuzz.ratio

    def apply(self, example: Texts, random: Random) -> Texts:
        return self.annotate(example) if random.random() < self.options.fuzzy_corpus_ratio else example

    def annotate(self, example: Texts) -> Texts:
        options, source = self.options, tidy(example["src"])
        shortest, longest = options.fuzzymatch_min_length, options.fuzzymatch_max_length
        if options.fuzzy_token in source or not max(shortest, 1) <= len(source) <= longest:
            return example
        sources, targets = _memory(self._context.pair_lists["fuzzymatch"], shortest, longest)
        for found, _, place in self._extract(
            source, sources, scorer=self._similarity, score_cutoff=options.fuzzy_threshold, limit=2
        ):
            # A memory often holds the corpus itself, and would then give each reference away.
            if self._context.predicts or found != source:
                return example | {"src": f"{example['src']} {options.fuzzy_token} {targets[place]}"}
        return example
