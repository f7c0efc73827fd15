"""Encodes spans as rows of token ids, counts what it drops, and checks what a model can read."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from random import Random

import numpy as np

from trainkit.config.sections.tokenizers import SIDES, Side
from trainkit.config.sections.transforms import DOCIFY
from trainkit.data.codec.base import TextCodec
from trainkit.data.codec.hf import HFCodec
from trainkit.data.corpus.corpora import Corpus
from trainkit.data.corpus.span import Record, Span
from trainkit.data.documents import Document, Joiner
from trainkit.data.rows import Row, Rows, mask_token
from trainkit.data.transforms.pipeline import TransformPipeline, TransformResult
from trainkit.errors import UserError
from trainkit.options import did_you_mean
from trainkit.readers.examples import BAD, bad_rows
from trainkit.readers.words import NEWLINE, is_blank
from trainkit.records import Integers
from trainkit.seeds import derive_seed

logger = logging.getLogger(__name__)

# The reasons for which an example is dropped or truncated.
EMPTY, OVERLONG, TRUNCATED, ALL_PROMPT = "empty", "overlong", "truncated", "all_prompt"
MAX_LENGTH, LOW_SCORE, NO_RESPONSE = "max_length", "score_threshold", "no_response"
EQUAL_REPLIES = "equal_replies"

TOLERATED_SHARE = 0.01
"""Of a corpus's examples, how many may be overlong or have unknown characters without an error."""
_SAMPLED_LINES = 2000
_SHOWN_CHARACTERS = 30


@dataclass
class Drops:
    """How many examples were dropped or truncated for each reason, and where the first one stands.

    `faults` are those of the bad rows, and `lengths` those of the overlong examples.
    """

    counts: Counter[str] = field(default_factory=Counter)
    firsts: dict[str, str] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)

    def add(self, reason: str, where: str) -> None:
        self.counts[reason] += 1
        self.firsts.setdefault(reason, where)

    def update(self, other: "Drops") -> None:
        self.counts.update(other.counts)
        self.firsts = other.firsts | self.firsts
        self.faults += other.faults
        self.lengths += other.lengths

    def add_bad(self, where: str, fault: str) -> None:
        self.add(BAD, where)
        self.faults.append(f"{where}: {fault}")


@dataclass(frozen=True)
class Encoded:
    """A span's surviving records, as rows. records: [rows], their numbers in the corpus."""

    corpus: str
    epoch: int
    records: Integers
    rows: Rows
    drops: Drops


@dataclass(frozen=True)
class EncodingRules:
    """`seed` is None for scoring, which neither samples nor filters.

    `masks_prompts` None scores only the replies of prompts and conversations, but all of a pair.
    """

    length_limit: int
    truncates: bool = True
    refuses_empty: bool = False
    seed: int | None = None
    masks_prompts: bool | None = None
    score_threshold: float | None = None


@dataclass(frozen=True)
class Example:
    """`ids` are all that the decoder reads and writes; those that it is not scored on are `mask_token`."""

    source: list[int]
    ids: list[int]
    rejection: str | None


class Encoder:
    """Encodes spans. It holds no corpus, so it is cheap to send to a worker."""

    def __init__(self, codec: TextCodec, corpora: Iterable[Corpus], rules: EncodingRules) -> None:
        self.codec = codec
        self.rules = rules
        for corpus in corpora:
            _check_corpus_kind(corpus, codec)
        self._pipelines = {corpus.name: _pipeline_of(corpus, codec) for corpus in corpora}
        self._configs = {corpus.name: corpus.config for corpus in corpora}
        self._layouts = {corpus.name: corpus.layout for corpus in corpora}

    def records(self, span: Span) -> Iterator[Record]:
        """The span's examples, which under `docify` are documents."""
        if span.neighbours is None or (self.codec.chat and self._layouts[span.corpus] == "prompts"):
            return span.records()
        rules, fits, random_for = self.rules, partial(self._fits, span), partial(self._random, span)
        pipeline = self._pipelines[span.corpus]
        return Joiner(pipeline, fits, random_for, rules.score_threshold, rules.seed is not None).records(span)

    def _fits(self, span: Span, document: TransformResult) -> bool:
        """Lines must not be dropped or cut just because they were joined."""
        codec, config = self.codec, self._configs[span.corpus]
        if document.rejection == "filtertoolong" and self.rules.seed is not None:
            return False
        source, target = (len(document.tokens.get(side, ())) for side in SIDES)
        if not codec.translates:
            return len(codec.opening()) + source + target <= self._limit
        source += len(codec.framed_source([], config.src_lang, self._limit))
        return max(source, target + len(codec.framed_target([], config.tgt_lang)) - 1) <= self._limit

    @property
    def _max_length(self) -> int | None:
        options = self.codec.options.huggingface_tokenize if isinstance(self.codec, HFCodec) else None
        return options.max_length if options and self.rules.seed is not None else None

    @property
    def _limit(self) -> int:
        return min(self.rules.length_limit, self._max_length or self.rules.length_limit)

    def encode(self, span: Span) -> Encoded:
        drops, records = Drops(), []
        for record in self.records(span):
            if record.fault:
                drops.add_bad(span.where(record), record.fault)
            elif record.scores_below(self.rules.score_threshold):
                drops.add(LOW_SCORE, span.where(record))
            else:
                records.append(record)
        layout = self._layouts[span.corpus]
        rows: Iterable[Row | None]
        if layout == "running text" and isinstance(self.codec, HFCodec) and not span.is_fasta:
            rows = self._joined_lines(self.codec, span, records)
        elif layout in ("running text", "documents"):
            rows = (self._text_line(span, record, drops) for record in records)
        else:
            pairs = [(record, row) for record in records for row in self._rows(span, record, drops)]
            records, rows = [record for record, _ in pairs], (row for _, row in pairs)
        kept = [(record, row) for record, row in zip(records, rows, strict=True) if row]
        numbers = np.array([record.number for record, _ in kept], dtype=np.int64)
        scored = Rows.of([row for _, row in kept], [record.score for record, _ in kept])
        return Encoded(span.corpus, span.epoch, numbers, scored, drops)

    def check_bad_rows(self, corpus: str, drops: Drops) -> None:
        if drops.faults and self._configs[corpus].on_bad_row == "error":
            raise bad_rows(list(dict.fromkeys(drops.faults)))

    def _random(self, span: Span, record: Record) -> Random | None:
        if self.rules.seed is None or not self._pipelines[span.corpus].is_random:
            return None
        return Random(derive_seed(self.rules.seed, span.corpus, span.epoch, record.number))

    def _text_line(self, span: Span, record: Record, drops: Drops) -> Row | None:
        pipeline, random = self._pipelines[span.corpus], self._random(span, record)
        if is_blank(record.texts["src"]):  # In running text its spaces stay, if the tokenizer keeps spaces.
            tokens = [] if span.holds_documents else pipeline.split(record.texts["src"], "src")
        else:
            tokens = pipeline.apply(record.texts, random).tokens["src"]
        if span.holds_documents and not tokens:
            self._drop_empty(span, record, "src", drops)
            return None
        vocabulary = self.codec.output_vocabulary
        ending = [self.codec.end_id] if record.ends_document else vocabulary.ids_of([NEWLINE])
        return Row([], self.codec.end_id, [*vocabulary.ids_of(tokens), *ending])

    def _joined_lines(self, codec: HFCodec, span: Span, records: list[Record]) -> Iterator[Row]:
        """Such tokenizers merge across line ends, so they get joined text. A token goes to its first line."""
        pipeline, vocabulary = self._pipelines[span.corpus], codec.output_vocabulary
        randoms, lines = [self._random(span, record) for record in records], []
        for record, random in zip(records, randoms, strict=True):
            texts = (
                record.texts if is_blank(record.texts["src"]) else pipeline.rewrite(record.texts, random)[0]
            )
            lines.append(texts["src"].replace(NEWLINE, "\n") + "\n" * (not record.ends_document))
        ids, offsets = codec.tokenizer.encode_with_offsets("".join(lines))
        starts = np.maximum.accumulate([0, *(start for start, _ in offsets)])[1:]
        bounds = [0, *np.searchsorted(starts, list(accumulate(map(len, lines[:-1])))).tolist(), len(ids)]
        for record, random, first, stop in zip(records, randoms, bounds, bounds[1:], strict=False):
            line = ids[first:stop]
            if pipeline.alters_tokens and not is_blank(record.texts["src"]):
                line = vocabulary.ids_of(
                    pipeline.apply_to_tokens({"src": vocabulary.tokens_of(line)}, random)[0]["src"]
                )
            yield Row([], codec.end_id, line + [codec.end_id] * record.ends_document)

    def _drop_empty(self, span: Span, record: Record, side: Side, drops: Drops) -> None:
        if self.rules.refuses_empty:
            hint = "remove the example, or set skip_empty_level: warning"
            raise UserError(f"{span.where(record, side)}: this {span.unit(side)} is empty; {hint}")
        drops.add(EMPTY, span.where(record, side))

    def _rows(self, span: Span, record: Record, drops: Drops) -> list[Row | None]:
        if empty_side := next((side for side, text in record.texts.items() if is_blank(text)), None):
            self._drop_empty(span, record, empty_side, drops)
            return []
        if self.codec.chat is None or record.conversation is None:
            if isinstance(example := self._plain(span, record), str):
                self._drop_empty(span, record, example, drops)
                return []
            examples = [example]
        else:
            try:
                examples = list(self._conversation(span, record))
            except UserError as error:
                drops.add_bad(span.where(record), str(error))
                return []
        rejection = next((each.rejection for each in examples if each.rejection), None)
        if rejection and (self.rules.seed is not None or rejection == NO_RESPONSE):
            drops.add(rejection, span.where(record))
            return []
        return [self._fit_to_limit(each, span, record, drops) for each in examples]

    def _conversation(self, span: Span, record: Record) -> Iterator[Example]:
        chat = self.codec.chat
        assert chat and record.conversation
        chat.check_not_rendered(record.conversation.messages)
        if self.rules.masks_prompts is False:
            ids = chat.encode_unmasked(*record.conversation)
            sequences = [(ids, [True] * len(ids))]
        else:
            sequences = chat.encode(*record.conversation)
        for ids, are_replies in sequences:
            tokens = self.codec.output_vocabulary.tokens_of(chat.tokenizer.within(ids, self.codec.sizes[0]))
            marked = [
                each if is_reply else mask_token(each)
                for each, is_reply in zip(ids, are_replies, strict=True)
            ]
            yield Example([], marked, self._pipelines[span.corpus].rejection({"src": tokens}))

    def _plain(self, span: Span, record: Record) -> Example | Side:
        """The example without a chat template, or else the side that the transforms have left empty."""
        codec, pipeline, random = self.codec, self._pipelines[span.corpus], self._random(span, record)
        if part := record.conversation and record.conversation.beyond_plain_text:
            raise UserError(f"{span.where(record)}: this row has {part}, but {_no_template_hint(codec)}")
        # A prompt is split apart from its reply, so that it has the same ids here as when it is continued.
        tokens, rejection, prompt_length = (
            record.transformed if isinstance(record, Document) else pipeline.apply(record.texts, random)
        )
        if empty_side := next((side for side, each in tokens.items() if not each), None):
            return empty_side
        first = codec.vocabularies["src"].ids_of(tokens["src"]) if "tgt" in tokens else []
        text = codec.output_vocabulary.ids_of(tokens.get("tgt", tokens["src"]))
        if "tgt" in record.texts and codec.end_id in text:
            # A reply that came with its end token gets no second one.
            _, end, rest = record.texts["tgt"].rpartition(codec.output_vocabulary.tokens[codec.end_id])
            if end and not rest.replace(NEWLINE, "").strip():
                text = text[: -1 - text[::-1].index(codec.end_id)]
        if codec.translates:
            return Example(first, codec.framed_target(text, self._configs[span.corpus].tgt_lang), rejection)
        opening, text = codec.opening(), [*text, codec.end_id]
        if pipeline.marks_prompts and "tgt" not in tokens:
            # Trained in full, a line with no marked end would teach the model its prompt.
            first, text = text[: prompt_length or 0], text[prompt_length or 0 :]
            rejection = NO_RESPONSE if prompt_length is None else rejection
        masks = (
            record.conversation is not None if self.rules.masks_prompts is None else self.rules.masks_prompts
        )
        return Example([], [*opening, *(map(mask_token, first) if masks else first), *text], rejection)

    def _fit_to_limit(self, example: Example, span: Span, record: Record, drops: Drops) -> Row | None:
        """Applies the length limit. A truncated text did not end there, so it loses its end token too."""
        codec, rules, language = self.codec, self.rules, self._configs[span.corpus].src_lang
        asked, limit = self._max_length, self._limit
        source = codec.framed_source(example.source, language, 2**31) if codec.translates else []
        row = Row(source, example.ids[0], example.ids[1:])
        if max(row.labels, default=-1) < 0:
            drops.add(ALL_PROMPT, span.where(record))
            return None
        if max(len(source), len(row.labels)) <= limit:
            return row
        where = span.where(record, "src" if len(source) > limit else codec.output_side)
        reason = MAX_LENGTH if limit == asked else TRUNCATED if rules.truncates else OVERLONG
        if reason != OVERLONG and max(row.labels[:limit]) < 0:
            reason = ALL_PROMPT
        drops.add(reason, where)
        drops.lengths += [max(len(source), len(row.labels))] * (reason == OVERLONG)
        if reason in (OVERLONG, ALL_PROMPT):
            return None
        source = codec.framed_source(example.source, language, limit) if codec.translates else []
        return Row(source, row.opener, row.labels[:limit])


def _pipeline_of(corpus: Corpus, codec: TextCodec) -> TransformPipeline:
    pipeline = codec.pipeline(corpus.transforms, corpus.config)
    return pipeline.without(DOCIFY) if corpus.is_running_text else pipeline


def _no_template_hint(codec: TextCodec) -> str:
    """Only a Hugging Face tokenizer takes a recipe's `chat_template`, so the fix depends on the codec."""
    if codec.translates:
        return "an encoder-decoder reads one text; put it all in the prompt, or name the columns in `fields`"
    if isinstance(codec, HFCodec):
        return "this model has no chat template; give one with the recipe's chat_template"
    return (
        "this model has no chat template, and only a Hugging Face tokenizer can be given one; use a table of"
        " prompts and responses alone, a Hugging Face model, or a model trained with huggingface_tokenize"
    )


def _check_corpus_kind(corpus: Corpus, codec: TextCodec) -> None:
    """Refuses a corpus that the model cannot read, before any of it is encoded."""
    where, config = f"corpus {corpus.name}", corpus.config
    if codec.translates and corpus.layout not in ("pairs", "prompts"):
        fault = f"{corpus.describe_files()} holds {corpus.layout}, but a translation model needs pairs"
        raise UserError(f"{where}: {fault}; name their columns with `fields: {{src: ..., tgt: ...}}`")
    if corpus.layout == "conversations" and codec.chat is None:
        raise UserError(
            f"{where}: {corpus.describe_files()} holds conversations, but {_no_template_hint(codec)}"
        )
    if codec.languages or "normalize" not in corpus.transforms:
        languages = {f"data.{corpus.name}.{key}": getattr(config, key) for key in ("src_lang", "tgt_lang")}
        check_languages(codec, languages)
    if corpus.layout == "documents" and DOCIFY in corpus.transforms:
        logger.warning("%s: %s has no effect, as each of its rows is a document already", where, DOCIFY)
    if codec.chat and corpus.layout in ("prompts", "conversations"):
        for name in codec.pipeline(corpus.transforms, config).non_filters:
            logger.warning("%s: %s has no effect on what goes through the chat template", where, name)


def check_tokenizer_coverage(corpora: Iterable[Corpus], codec: TextCodec) -> None:
    """Refuses a tokenizer that lacks the data's characters: the model would learn its unknown token."""
    for corpus in corpora:
        pipeline, counts, affected = codec.pipeline(corpus.transforms, corpus.config), Counter[str](), 0
        spans = corpus.shuffled(0, min(_SAMPLED_LINES, len(corpus)), seed=0)
        records = [each for span in spans for each in span.records()]
        for record in records:
            texts = pipeline.rewrite(record.texts, None)[0]
            found = {each for side, text in texts.items() for each in codec.unreadable(text, side)}
            counts.update(found)
            affected += bool(found)
        if affected > TOLERATED_SHARE * len(records):
            shown = " ".join(each for each, _ in counts.most_common(_SHOWN_CHARACTERS))
            fault = f"{affected / len(records):.0%} of its examples have characters that the model lacks"
            key = (
                "added_tokens" if codec.tokenizer_name == "huggingface_tokenize" else "training.update_vocab"
            )
            hint = f"give the model those with {key}, or set training.allow_unknown_characters"
            raise UserError(f"corpus {corpus.name}: {fault}: {shown}; {hint}")
        if isinstance(codec, HFCodec) and codec.translates:
            _warn_of_lost_spacing(
                corpus.name, [each.texts["tgt"] for each in records if "tgt" in each.texts], codec
            )


def _warn_of_lost_spacing(corpus: str, targets: list[str], codec: HFCodec) -> None:
    """T5's tokenizer has no line break, and puts a space after each added token."""

    def spacing(text: str) -> tuple[int, int]:
        return len(text.split()), text.strip().count("\n")

    texts = [each.replace(NEWLINE, "\n") for each in targets]
    pairs = ((each, codec.tokenizer.decode(codec.tokenizer.encode_target(each))) for each in texts)
    changed = [pair for pair in pairs if spacing(pair[0]) != spacing(pair[1])]
    if len(changed) > TOLERATED_SHARE * len(texts):
        logger.warning(
            "corpus %s: the tokenizer changes the line breaks or spaces of %.0f%% of its targets, so the"
            " model cannot write them as they are. %.200r becomes %.200r",
            *(corpus, 100 * len(changed) / len(texts), *min(changed, key=lambda pair: len(pair[0]))),
        )


def check_languages(codec: TextCodec, languages: dict[str, str | None]) -> None:
    """Checks languages against the model's. Each is keyed by the option or flag that gave it."""
    known = codec.languages
    for key, language in languages.items():
        if language and not known:
            # A corpus's language still decides how it is scored. A flag's would be taken for a choice.
            if key.startswith("--"):
                by_tag = "choose by its tag, with --src-prefix or --tgt-prefix"
                hint = by_tag if "prefix" in codec.transforms else "leave it out"
                raise UserError(f"{key} cannot act, as this model has no language tokens; {hint}")
            if not (codec.translates and key.endswith("tgt_lang")):
                logger.warning("%s has no effect: this model has no language tokens", key)
        elif known and language not in known:
            fault = (
                f"is `{language}`, which this model lacks"
                if language
                else "is needed by this multilingual model"
            )
            begun = [each for each in known if language and each.lower().startswith(language.lower()[:3])]
            some = f"its languages are spelt as in {', '.join((begun or list(known))[:4])}"
            raise UserError(f"{key} {fault}; {(language and did_you_mean(language, known)) or some}")
