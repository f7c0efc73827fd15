"""A list of transforms: those on text, then one tokenizer, then those on tokens."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Any, NamedTuple, NoReturn

from trainkit.config.sections.augmentations import DocifyConfig
from trainkit.config.sections.tokenizers import SIDES, Side
from trainkit.config.sections.transforms import (
    BUILT_IN,
    DOCIFY,
    PAIR_FILES,
    PROMPT_END,
    load_plugin,
    tokenizers_among,
    with_tokenizer,
)
from trainkit.data.transforms.annotating import FuzzyMatch, InlineTags, Terminology
from trainkit.data.transforms.bart import Bart
from trainkit.data.transforms.base import (
    Annotator,
    Texts,
    Tokens,
    TokenTransform,
    Transform,
    TransformContext,
)
from trainkit.data.transforms.filters import Clean, LengthFilter
from trainkit.data.transforms.rewriting import (
    PROMPT_MARK,
    MarkPromptEnd,
    Normalize,
    SwitchOut,
    TextAffix,
    TokenAffix,
    TokenDrop,
    TokenMask,
    Uppercase,
)
from trainkit.data.transforms.tokenizers import TOKENIZERS, Tokenizer
from trainkit.errors import UserError
from trainkit.readers.words import NEWLINE, join_words, split_at_newlines, split_words

AFFIXES = ("prefix", "suffix")

TRANSFORMS: dict[str, Callable[[Any, TransformContext], Transform[Any]]] = {
    "filtertoolong": lambda options, context: LengthFilter(options, context, operator.le),
    "filtertooshort": lambda options, context: LengthFilter(options, context, operator.ge),
    "normalize": lambda options, _: Normalize(options),
    "clean": lambda options, _: Clean(options),
    "uppercase": lambda options, context: Uppercase(options.upper_corpus_ratio, context.specials),
    "switchout": lambda options, context: SwitchOut(options.switchout_temperature, context),
    "tokendrop": lambda options, context: TokenDrop(options.tokendrop_temperature, context),
    "tokenmask": lambda options, context: TokenMask(options.tokenmask_temperature, context),
    PROMPT_END: lambda options, _: MarkPromptEnd(options.response_patterns),
    "terminology": Terminology,
    "inlinetags": InlineTags,
    "fuzzymatch": FuzzyMatch,
    # It only divides the list: what comes before it acts on each line, and the rest on their document.
    DOCIFY: lambda options, _: TokenTransform(options),
}
"""The built-in transforms' factories by name. Tokenizers are in `TOKENIZERS`."""


class TransformResult(NamedTuple):
    """`rejection` names the first filter that would drop the example.

    `prompt_length` counts the tokens of `src` before a marked prompt's end, if it has one.
    """

    tokens: Tokens
    rejection: str | None
    prompt_length: int | None = None


class _NoRandom(Random):
    """The generator of a transform that has not set `is_random`. Drawing from it is an error."""

    def random(self) -> NoReturn:
        raise UserError("a transform that draws from `random` must set is_random = True")

    def getrandbits(self, k: int) -> NoReturn:
        self.random()


_NO_RANDOM = _NoRandom()


class _Step:
    """A transform, built by name. `is_split` says that it comes after the tokenizer."""

    def __init__(self, name: str, context: TransformContext, tokenizer: Tokenizer, *, is_split: bool) -> None:
        options = context.options_of(name)
        self.name = name
        self.transform: Transform[Any]
        if name in AFFIXES:
            affixes = {side: getattr(options, f"{side}_{name}") for side in SIDES}
            self.transform = (TokenAffix if is_split else TextAffix)(affixes, is_prefix=name == "prefix")
        elif name == "bart":
            self.transform = Bart(options, context, tokenizer.words)
        elif name in TRANSFORMS:
            self.transform = TRANSFORMS[name](options, context)
        else:
            self.transform = load_plugin(name)(options)
        overrides = self.transform.overrides
        self.filters, self.alters, self.restores = map(overrides, ("keeps", "apply", "restore"))

    def runs(self, random: Random | None) -> bool:
        always = not self.transform.is_random or isinstance(self.transform, Annotator)
        return self.alters and (random is not None or always)

    def apply(self, example: dict[Side, Any], random: Random | None) -> dict[Side, Any]:
        if random is None and isinstance(self.transform, Annotator):
            return self.transform.annotate(example)
        sides = set(example)
        result = self.transform.apply(example, random if random and self.transform.is_random else _NO_RANDOM)
        form = str if self.transform.takes_text else list
        if self.name not in BUILT_IN and not (
            isinstance(result, dict)
            and set(result) == sides
            and all(isinstance(result[each], form) for each in sides)
        ):
            wanted = f"a dict with a {form.__name__} for {' and '.join(sorted(sides))}"
            raise UserError(f"the transform {self.name}: `apply` must return {wanted}, not {result!r:.80}")
        return result


class TransformPipeline:
    """Applies transforms in order. It is rebuilt when unpickled, so no transform needs to be picklable."""

    def __init__(self, names: Sequence[str], context: TransformContext) -> None:
        self._names, self._context = list(names), context
        tokenizer = next(iter(tokenizers_among(names)), "")  # With none, text is split into words.
        listed = with_tokenizer(names, tokenizer)
        place = listed.index(tokenizer)
        self._tokenizer = TOKENIZERS.get(tokenizer, Tokenizer)(context)
        self._before = [_Step(name, context, self._tokenizer, is_split=False) for name in listed[:place]]
        self._after = [_Step(name, context, self._tokenizer, is_split=True) for name in listed[place + 1 :]]
        self._steps = self._before + self._after
        self.docify: DocifyConfig | None = context.options_of(DOCIFY) if DOCIFY in names else None
        joins_at = next((at for at, step in enumerate(self._after) if step.name == DOCIFY), len(self._after))
        self._on_lines, self._on_documents = self._after[:joins_at], self._after[joins_at:]
        self.marks_prompts = PROMPT_END in names
        self.alters_tokens = any(step.alters for step in self._after)
        self.is_random = self._tokenizer.samples or any(step.transform.is_random for step in self._steps)
        if context.vocabularies:
            self._check_added_tokens()

    def __reduce__(self) -> tuple[Any, ...]:
        return TransformPipeline, (self._names, self._context)

    def without(self, *names: str) -> "TransformPipeline":
        kept = [name for name in self._names if name not in names]
        return self if kept == self._names else TransformPipeline(kept, self._context)

    def only(self, *names: str) -> "TransformPipeline":
        """Those transforms, and the tokenizer."""
        return self.without(*(step.name for step in self._steps if step.name not in names))

    def added_tokens(self, side: Side) -> list[str]:
        """What the vocabulary must hold, whatever the text."""
        tokens = self._tokenizer.added_tokens(self._context.owner(side))
        return [*tokens, *(token for step in self._steps for token in self._brought_in(step, side))]

    def _brought_in(self, step: _Step, side: Side) -> list[str]:
        if step.name == DOCIFY:
            return [NEWLINE]
        if step.name in PAIR_FILES:
            return self._context.options.markers([step.name])[side]
        if isinstance(step.transform, TokenTransform) and step in self._after:
            return list(step.transform.added_tokens(side))
        return []

    def _check_added_tokens(self) -> None:
        for side in ("src", "tgt"):
            vocabulary = self._context.vocabularies[self._context.owner(side)]
            for step in self._steps:
                if lacking := [token for token in self._brought_in(step, side) if token not in vocabulary]:
                    key = "added_tokens" if self._context.hf_tokenizer else "training.update_vocab"
                    fault = (
                        f"{step.name} brings in the token {lacking[0]}, which the model's vocabulary lacks"
                    )
                    hint = f"check its spelling, or train with {key}"
                    if self._context.hf_tokenizer and step.name in ("prefix", "suffix"):
                        hint += (
                            f". To add it as text, write `transforms: [{step.name}, huggingface_tokenize]`"
                        )
                    raise UserError(f"the transform {fault}; {hint}")

    def apply(self, texts: Mapping[Side, str], random: Random | None = None) -> TransformResult:
        """Runs all transforms. `random` is the only source of randomness, and is None outside training."""
        if self.docify:
            lines, rejections = zip(
                *(self.apply_to_line(each, random) for each in _lines(texts)), strict=True
            )
            tokens, rejection, _ = self.apply_to_document(join_lines(lines), random)
            return TransformResult(tokens, next(filter(None, rejections), rejection))
        tokens, rejection = self.apply_to_line(texts, random)
        if self.marks_prompts and PROMPT_MARK in tokens["src"]:
            return TransformResult(_unmarked(tokens), rejection, tokens["src"].index(PROMPT_MARK))
        return TransformResult(tokens, rejection)

    def apply_to_line(self, texts: Mapping[Side, str], random: Random | None) -> tuple[Tokens, str | None]:
        """Runs the transforms before `docify`, or all without it."""
        texts, rejection = self.rewrite(texts, random)
        tokens = {side: self._split(text, side, random) for side, text in texts.items()}
        tokens, later_rejection = self._run(self._on_lines, tokens, random)
        return tokens, rejection or later_rejection

    def apply_to_document(self, tokens: Tokens, random: Random | None) -> TransformResult:
        """Runs the transforms after `docify`."""
        return TransformResult(*self._run(self._on_documents, tokens, random))

    def without_markers(self, text: str) -> list[str]:
        """The parts of a text between its markers."""
        return self._tokenizer.around_markers(text)[::2]

    def rewrite(self, texts: Mapping[Side, str], random: Random | None) -> tuple[Texts, str | None]:
        """Runs the transforms before the tokenizer."""
        result, rejection = {side: text.replace("\n", NEWLINE) for side, text in texts.items()}, None
        for step in self._before:
            is_text = step.transform.takes_text
            example: dict[Side, Any] = (
                result if is_text else {side: split_words(result[side]) for side in result}
            )
            if rejection is None and step.filters and not step.transform.keeps(example):
                rule = step.transform.broken_rule(example) if isinstance(step.transform, Clean) else None
                rejection = f"{step.name}.{rule}" if rule else step.name
            if step.runs(random):
                example = step.apply(example, random)
                result = example if is_text else {side: join_words(example[side]) for side in example}
        return result, rejection

    def split(self, text: str, side: Side) -> list[str]:
        """Runs the tokenizer alone."""
        return self._tokenizer.split(text, self._context.owner(side), None)

    def _split(self, text: str, side: Side, random: Random | None) -> list[str]:
        """A prompt is split apart from its reply, so that it has the same tokens as when it is continued."""
        split, owner = self._tokenizer.split, self._context.owner(side)
        if not (self.marks_prompts and PROMPT_MARK in text):
            return split(text, owner, random)
        prompt, _, reply = text.rpartition(PROMPT_MARK)
        return [
            *split(prompt.replace(PROMPT_MARK, ""), owner, random),
            PROMPT_MARK,
            *split(reply, owner, random),
        ]

    def apply_to_tokens(self, tokens: Tokens, random: Random | None) -> tuple[Tokens, str | None]:
        """Runs the transforms after the tokenizer."""
        return self._run(self._after, tokens, random)

    def _run(self, steps: list[_Step], tokens: Tokens, random: Random | None) -> tuple[Tokens, str | None]:
        rejection = None
        for step in steps:
            if rejection is None and step.filters:
                is_kept = step.transform.keeps(_unmarked(tokens) if self.marks_prompts else tokens)
                rejection = None if is_kept else step.name
            tokens = step.apply(tokens, random) if step.runs(random) else tokens
        return tokens, rejection

    def rejection(self, tokens: Tokens) -> str | None:
        """The first filter that rejects tokens that were made by other means."""
        steps = (step for step in self._steps if not step.transform.takes_text)
        return next((step.name for step in steps if not step.transform.keeps(tokens)), None)

    @property
    def non_filters(self) -> list[str]:
        """The transforms that do nothing, or not all that they would, where `rejection` alone is asked."""
        return [
            step.name
            for step in self._steps
            if step.alters or step.transform.takes_text or step.name == DOCIFY
        ]

    def restore(self, tokens: list[str], side: Side) -> str:
        """The model's output as one line of text."""
        text = self._tokenizer.join(self.restore_tokens(tokens, side), self._context.owner(side))
        return self.restore_text(text, side)

    def restore_tokens(self, tokens: list[str], side: Side) -> list[str]:
        for step in reversed(self._on_documents):
            tokens = step.transform.restore(tokens, side)
        lines = split_at_newlines(tokens) if self.docify else [tokens]
        for step in reversed(self._on_lines):
            lines = [step.transform.restore(line, side) for line in lines]
        return join_lines([{side: line} for line in lines])[side]

    def restore_text(self, text: str, side: Side) -> str:
        text = _one_line(text)
        if not self.docify:
            return self._restore_line(text, side)
        lines = re.split(f" ?{NEWLINE} ?" if self._tokenizer.pads_line_breaks else NEWLINE, text)
        return NEWLINE.join(self._restore_line(line, side) for line in lines)

    def _restore_line(self, text: str, side: Side) -> str:
        for step in (step for step in reversed(self._before) if step.restores):
            restore = step.transform.restore
            text = (
                restore(text, side)
                if step.transform.takes_text
                else join_words(restore(split_words(text), side))
            )
        return _one_line(text)


def join_lines(lines: Sequence[Tokens]) -> Tokens:
    return {side: [token for line in lines for token in (NEWLINE, *line[side])][1:] for side in lines[0]}


def _lines(texts: Mapping[Side, str]) -> list[Texts]:
    """A document's lines. Sides with unequal numbers of them cannot be paired, and stay whole."""
    sides = [text.replace("\n", NEWLINE).split(NEWLINE) for text in texts.values()]
    if len(set(map(len, sides))) > 1:
        return [dict(texts)]
    return [dict(zip(texts, line, strict=True)) for line in zip(*sides, strict=True)]


def _unmarked(tokens: Tokens) -> Tokens:
    return {side: [token for token in each if token != PROMPT_MARK] for side, each in tokens.items()}


def _one_line(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n", NEWLINE)
