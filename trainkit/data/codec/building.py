"""Builds the SentencePiece models and vocabulary files that a recipe names but that do not exist."""

import filecmp
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from random import Random
from typing import get_args

from trainkit.config.recipe import Recipe
from trainkit.config.sections.tokenizers import Side
from trainkit.config.sections.transforms import FILTERS, NOISE, PAIR_FILES
from trainkit.data.codec.base import TextCodec
from trainkit.data.codec.loading import load_subwords, native_context, recipe_pair_lists, sentencepiece_models
from trainkit.data.corpus.corpora import Corpus
from trainkit.data.corpus.span import Record, Span
from trainkit.data.transforms.base import Tokens
from trainkit.data.transforms.pipeline import TransformPipeline
from trainkit.data.workers import Workers
from trainkit.errors import UserError
from trainkit.readers.words import NEWLINE, is_blank
from trainkit.runs.folder import RunFolder
from trainkit.seeds import derive_seed
from trainkit.storage import check_not_existing, replacing, write_text
from trainkit.tokenization.sentencepiece import train_subword_model
from trainkit.tokenization.vocabulary import write_counts

logger = logging.getLogger(__name__)

MAX_RECORDS = 200_000
MAX_CHARACTERS = 32_000_000

# The same for every run, so that a vocabulary depends on the data alone.
_SEED = 0

# SentencePiece skips sentences of more than 4,192 bytes.
_SENTENCE_CHARACTERS = 1000
_STAMP_FILE = "built-from.json"


def sample_spans(corpora: Sequence[Corpus], lines: int | None) -> Iterator[Span]:
    """`lines` random records of each corpus, or all for -1. None takes a sample of bounded size."""
    if lines is None:
        yield from _bounded(corpora)
        return
    for corpus in corpora:
        yield from corpus.shuffled(0, len(corpus) if lines < 0 else min(lines, len(corpus)), _SEED)


def _bounded(corpora: Sequence[Corpus]) -> Iterator[Span]:
    """Shares the bounds by weight. Small corpora go first, and leave what they do not use to the rest."""
    records, characters = MAX_RECORDS, MAX_CHARACTERS
    weight_left = sum(corpus.config.weight for corpus in corpora)
    for corpus in sorted(corpora, key=lambda each: len(each) / each.config.weight):
        share = corpus.config.weight / weight_left
        weight_left -= corpus.config.weight
        floor = characters * (1 - share)
        for span in corpus.shuffled(0, min(len(corpus), max(1, int(records * share))), _SEED):
            yield span
            records -= len(span.rows)
            characters -= sum(len(text) for record in span.records() for text in record.texts.values())
            if characters <= floor:
                break


def subword_files(recipe: Recipe) -> dict[Path, list[Side]]:
    """Each SentencePiece model of the recipe, with the sides that it serves."""
    is_built = recipe.builds_tokenizer and recipe.uses("sentencepiece")
    return _by_file({side: recipe.subword_model_path(side) for side in recipe.sides if is_built})


def vocabulary_files(recipe: Recipe) -> dict[Path, list[Side]]:
    return _by_file({side: recipe.vocabulary_path(side) for side in recipe.sides if recipe.builds_tokenizer})


def _by_file(paths: Mapping[Side, Path | None]) -> dict[Path, list[Side]]:
    return {path: [side for side in paths if paths[side] == path] for path in paths.values() if path}


def needs_building(recipe: Recipe, corpora: Sequence[Corpus]) -> list[Path]:
    """The files that `train` would build."""
    outdated = _outdated(recipe, corpora)
    return [path for path in _all_files(recipe) if path in outdated or not path.exists()]


def discard_outdated(recipe: Recipe, corpora: Sequence[Corpus]) -> None:
    """Removes the tokenizer files generated in the run folder if other data or options made them."""
    for path in _outdated(recipe, corpora):
        path.unlink(missing_ok=True)
    if any(not path.exists() for path in _generated_files(recipe)):
        write_text(recipe.tokenizer_folder / _STAMP_FILE, _build_stamp(recipe, corpora))


def check_vocabulary_is_unused(recipe: Recipe) -> None:
    """Refuses to replace a vocabulary once a checkpoint uses it."""
    run = RunFolder(Path(recipe.training.model_path))
    if run.steps() and (used := [path for path in vocabulary_files(recipe) if path.exists()]):
        hint = "name another file with src_vocab, or choose another training.model_path"
        raise UserError(f"the checkpoints in {run.path} need {used[0]} as it is; {hint}")


def _outdated(recipe: Recipe, corpora: Sequence[Corpus]) -> list[Path]:
    """Files that the recipe names are the user's, and those that a checkpoint uses are settled."""
    stamp = recipe.tokenizer_folder / _STAMP_FILE
    if RunFolder(Path(recipe.training.model_path)).steps() or not stamp.exists():
        return []
    if stamp.read_text() == _build_stamp(recipe, corpora):
        return []
    return [*_generated_files(recipe), *_unused_vocabularies(recipe)]


def _unused_vocabularies(recipe: Recipe) -> list[Path]:
    """Those counted for an earlier recipe, which would otherwise pass for what the new stamp describes."""
    in_use = {path.resolve() for path in _all_files(recipe)}
    counted = (recipe.tokenizer_folder / f"{side}.vocab" for side in get_args(Side))
    return [path for path in counted if path.resolve() not in in_use]


def _all_files(recipe: Recipe) -> list[Path]:
    return [*subword_files(recipe), *vocabulary_files(recipe)]


def _generated_files(recipe: Recipe) -> list[Path]:
    options = recipe.transforms_configs.sentencepiece
    named = (recipe.src_vocab, recipe.tgt_vocab, options.src_subword_model, options.tgt_subword_model)
    return [path for path in _all_files(recipe) if path not in map(Path, filter(None, named))]


def _build_stamp(recipe: Recipe, corpora: Sequence[Corpus]) -> str:
    options = recipe.transforms_configs.sentencepiece
    spelt_out = ["characters" in each.transforms for each in corpora]
    settings = [
        recipe.transforms_configs.settings(_token_shaping(each.transforms), each.config) for each in corpora
    ]
    return json.dumps(
        {
            "corpora": [
                (each.fingerprint, each.config.weight, each.config.valid_fraction) for each in corpora
            ],
            "options": {name: getattr(options, name) for name in options.TRAINING_KEYS},
            "sizes": (recipe.src_vocab_size, recipe.tgt_vocab_size, recipe.share_vocab),
        }
        # Only where it is used, so that the stamps of other runs stay valid.
        | ({"characters": spelt_out} if any(spelt_out) else {})
        | ({"transforms": settings, "models": _given_models(recipe)} if any(settings) else {})
        | {name: each.fingerprint for name, each in recipe_pair_lists(recipe).items()}
    )


def _token_shaping(transforms: Sequence[str]) -> list[str]:
    """The transforms that decide which tokens there are."""
    return [name for name in transforms if name not in (*FILTERS, *NOISE)]


def _given_models(recipe: Recipe) -> list[str]:
    """Fingerprints of the subword models that trainkit never trains."""
    is_given = recipe.builds_tokenizer and recipe.tokenizer != "sentencepiece"
    return [
        hashlib.sha256(each.serialized).hexdigest()
        for each in (load_subwords(recipe) if is_given else {}).values()
    ]


def build_subword_models(recipe: Recipe, corpora: Sequence[Corpus], lines: int | None = None) -> list[Path]:
    """Trains each missing model on the sample that `lines` describes (see `sample_spans`)."""
    missing = {path: sides for path, sides in subword_files(recipe).items() if not path.exists()}
    options = recipe.transforms_configs.sentencepiece
    raw = [corpus for corpus in corpora if "sentencepiece" in corpus.transforms]
    for path, sides in missing.items():
        size_key = f"{recipe.vocabulary_side(sides[0])}_vocab_size"
        # Two models that feed one vocabulary must fit in it together.
        size = getattr(recipe, size_key) // (len(subword_files(recipe)) if recipe.share_vocab else 1)
        logger.info("Training the SentencePiece model %s", path)
        sentences = list(
            _sentences(recipe, raw, lines, sides if recipe.model.has_encoder else get_args(Side))
        )
        if not sentences:
            files = ", ".join(corpus.describe_files() for corpus in raw or corpora)
            raise UserError(f"cannot train {path}: there is no text for sentencepiece in {files}")
        try:
            model = train_subword_model(
                sentences,
                size=size,
                model_type=options.model_type or ("unigram" if recipe.model.has_encoder else "bpe"),
                character_coverage=options.character_coverage,
                byte_fallback=options.byte_fallback,
                symbols=options.user_defined_symbols,
                # A language model's text goes on from line to line, and its indentation counts.
                marks_starts=recipe.model.has_encoder,
            )
        except ValueError as error:
            hint = f"check {size_key} and transforms_configs.sentencepiece"
            raise UserError(f"cannot train {path}; {hint}. SentencePiece says: {error}") from error
        with replacing(path) as draft:
            draft.write_bytes(model.serialized)
    return list(missing)


def _sentences(
    recipe: Recipe, corpora: Sequence[Corpus], lines: int | None, sides: Sequence[Side]
) -> Iterator[str]:
    """The text as the transforms before `sentencepiece` leave it."""
    lists = recipe_pair_lists(recipe)
    pipelines = {
        each.name: TransformPipeline(
            _token_shaping(each.transforms[: each.transforms.index("sentencepiece")]),
            native_context(recipe, {}, each.config, lists),
        )
        for each in corpora
    }
    for span in sample_spans(corpora, lines):
        for record in _non_blank_records(span):
            pipeline = pipelines[span.corpus]
            texts = pipeline.rewrite(record.texts, _random(pipeline, span, record))[0]
            parts = (part for side in sides for part in pipeline.without_markers(texts.get(side, "")))
            lines_of_text = (line for part in parts for line in part.split(NEWLINE))
            for text in filterfalse(is_blank, lines_of_text):
                yield from (
                    text[at : at + _SENTENCE_CHARACTERS] for at in range(0, len(text), _SENTENCE_CHARACTERS)
                )


def _non_blank_records(span: Span) -> Iterator[Record]:
    return (each for each in span.records() if not all(map(is_blank, each.texts.values())))


def _random(pipeline: TransformPipeline, span: Span, record: Record) -> Random | None:
    """The run's seed has no say, so that a vocabulary depends on the data alone."""
    return Random(derive_seed(span.corpus, record.number)) if pipeline.is_random else None


def build_vocabularies(
    recipe: Recipe, corpora: Sequence[Corpus], lines: int | None = None, *, replace: bool = False
) -> list[Path]:
    """Counts the sample's tokens into each missing vocabulary file, or into all with `replace`."""
    wanted = {path: sides for path, sides in vocabulary_files(recipe).items() if replace or not path.exists()}
    if not wanted:
        return []
    logger.info("Counting tokens for %s", " and ".join(map(str, wanted)))
    subwords, lists = load_subwords(recipe), recipe_pair_lists(recipe)
    models = sentencepiece_models(recipe, subwords)
    counter = _TokenCounter(
        {
            corpus.name: TransformPipeline(
                _token_shaping(corpus.transforms), native_context(recipe, subwords, corpus.config, lists)
            )
            for corpus in corpora
        },
        {corpus.name for corpus in corpora if corpus.is_running_text},
        recipe.sides,
        samples=not models,
    )
    totals: dict[Side, Counter[str]] = {side: Counter() for side in recipe.sides}
    with Workers(counter, recipe.training.num_workers) as workers:
        for counts in workers.map(_TokenCounter.count, sample_spans(corpora, lines)):
            for side, side_counts in counts.items():
                totals[side].update(side_counts)
    for path, sides in wanted.items():
        combined: Counter[str] = Counter()
        for side in sides:
            combined.update(totals[side])
        if not combined:
            files = ", ".join(corpus.describe_files() for corpus in corpora)
            held_out = " that valid_fraction leaves" * any(corpus.config.valid_fraction for corpus in corpora)
            raise UserError(f"cannot build {path}: {files} holds no text{held_out}")
        if models:
            # A piece that the sample lacks still turns up in other text and in sampled splits, and a
            # character that the model lacks is unknown however often it was seen.
            combined = Counter(
                {piece: combined[piece] for side in sides for piece in models[side].pieces()}
                | {NEWLINE: combined[NEWLINE]}
            )
        write_counts(path, combined)
    return list(wanted)


@dataclass(frozen=True)
class _TokenCounter:
    """With `samples` it also counts what random transforms make, which would otherwise all be unknown."""

    pipelines: Mapping[str, TransformPipeline]
    running_text: set[str]
    sides: Sequence[Side]
    samples: bool

    def count(self, span: Span) -> dict[Side, Counter[str]]:
        counts = self._counts(span, at_random=False)
        if self.samples and self.pipelines[span.corpus].is_random:
            counts = {
                side: counts[side] | sampled for side, sampled in self._counts(span, at_random=True).items()
            }
        if span.corpus in self.running_text and not span.holds_documents:
            counts["src"][NEWLINE] += len(span.rows)
        return counts

    def _counts(self, span: Span, *, at_random: bool) -> dict[Side, Counter[str]]:
        counts: dict[Side, Counter[str]] = {side: Counter() for side in self.sides}
        pipeline = self.pipelines[span.corpus]
        # Outside training they would look up every line, which is slow, and not what training sees.
        pipeline = pipeline if at_random else pipeline.without(*PAIR_FILES)
        for record in _non_blank_records(span):
            random = _random(pipeline, span, record) if at_random else None
            for side, tokens in pipeline.apply(record.texts, random).tokens.items():
                counts[side if side in counts else "src"].update(tokens)
        return counts


def write_samples(recipe: Recipe, corpora: Sequence[Corpus], codec: TextCodec) -> None:
    """Writes the tokens of `n_sample` lines, if the filters keep them, to `<save_data>/<corpus>.<side>`."""
    if recipe.n_sample and not recipe.save_data:
        logger.warning("n_sample has no effect on train without save_data")
    if not (recipe.n_sample and recipe.save_data):
        return
    for corpus in corpora:
        paths = {side: recipe.sample_path(corpus.name, side) for side in recipe.sides}
        pipeline = codec.pipeline(corpus.transforms, corpus.config)
        with ExitStack() as stack:
            drafts = {side: stack.enter_context(replacing(path)) for side, path in paths.items()}
            files = {
                side: stack.enter_context(draft.open("w", encoding="utf-8")) for side, draft in drafts.items()
            }
            for record in (
                each for span in sample_spans([corpus], recipe.n_sample) for each in span.records()
            ):
                tokens, rejection = _kept_tokens(record, codec, pipeline)
                is_low = record.scores_below(recipe.training.score_threshold)
                if not is_low and (corpus.is_running_text or not rejection):
                    for side, file in files.items():
                        file.write(" ".join(tokens[side]) + "\n")
            for side, path in paths.items():
                files[side].flush()
                # The very same sample is what an interrupted start has left.
                if not (
                    recipe.overwrite or (path.is_file() and filecmp.cmp(path, drafts[side], shallow=False))
                ):
                    check_not_existing(path, "set overwrite: true to replace it")
        logger.info("Wrote a sample of corpus %s to %s", corpus.name, recipe.save_data)


def _kept_tokens(record: Record, codec: TextCodec, pipeline: TransformPipeline) -> tuple[Tokens, str | None]:
    """A language model has one side, on which a reply follows its prompt."""
    if codec.chat and record.conversation:
        tokens: Tokens = {
            "src": codec.output_vocabulary.tokens_of(codec.chat.encode_unmasked(*record.conversation))
        }
        return tokens, pipeline.rejection(tokens)
    tokens, rejection, _ = pipeline.apply(record.texts)
    if not codec.translates:
        tokens = {"src": [each for side in tokens.values() for each in side]}
    return tokens, rejection
