"""SentencePiece models: loading, training, encoding, and subword sampling that follows a seed."""

import copy
import io
import math
import re
from bisect import bisect
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, groupby
from pathlib import Path
from random import Random
from typing import Any

from trainkit.errors import UserError
from trainkit.readers.words import NEWLINE

WORD_START = "▁"

_Choices = tuple[list[str], list[float]]

MAX_NBEST = 512
"""SentencePiece lists no more splits than this."""

_LOSSLESS = "trainkit-lossless"
# Below this, 256 pieces for bytes would leave too few for the text.
_MIN_SIZE_WITH_BYTES = 512
_TOO_FEW_PIECES = re.compile(r"smaller than required_chars\. (\d+) vs (\d+)")
_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")


class SubwordModel:
    """A SentencePiece model. It is pickled and saved as its bytes."""

    def __init__(self, serialized: bytes) -> None:
        import sentencepiece

        self.serialized = serialized
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=serialized)

    @classmethod
    def load(cls, path: Path) -> "SubwordModel":
        try:
            if serialized := path.read_bytes():
                return cls(serialized)
        except OSError as error:
            raise UserError(f"{path}: cannot read this SentencePiece model: {error.strerror}") from error
        except (RuntimeError, ValueError):
            pass
        raise UserError(f"{path}: is not a SentencePiece model; name the .model file, or delete this one")

    def __reduce__(self) -> tuple[Any, ...]:
        return SubwordModel, (self.serialized,)

    def pieces(self) -> list[str]:
        """Every piece that text can split into, in the order of their ids."""
        processor = self._processor
        ids = [i for i in range(len(processor)) if not (processor.is_control(i) or processor.is_unknown(i))]
        return processor.id_to_piece(ids)

    @cached_property
    def is_lossless(self) -> bool:
        """Whether trainkit trained it to take a line as it stands. Others get words, and may normalize."""
        return bool(self._proto.normalizer_spec.name == _LOSSLESS)

    @property
    def marks_starts(self) -> bool:
        """Whether it puts a space before a line, so that its first word is split as any other."""
        return bool(self._proto.normalizer_spec.add_dummy_prefix)

    @property
    def has_bytes(self) -> bool:
        return bool(self._proto.trainer_spec.byte_fallback)

    @property
    def character_map(self) -> bytes:
        """Its compiled normalization rules, if it has any."""
        return bytes(self._proto.normalizer_spec.precompiled_charsmap)

    @property
    def collapses_spaces(self) -> bool:
        return bool(self._proto.normalizer_spec.remove_extra_whitespaces)

    def symbols(self) -> list[str]:
        """The pieces that it never splits or merges."""
        return [each.piece for each in self._proto.pieces if each.type == each.USER_DEFINED]

    def unusual_settings(self) -> list[str]:
        """Those with which it does more than mark spaces and search its pieces."""
        proto = self._proto
        settings = {
            "model_type: word": self.kind == "word",
            "treat_whitespace_as_suffix": proto.trainer_spec.treat_whitespace_as_suffix,
            "unescaped spaces": not proto.normalizer_spec.escape_whitespaces,
            "unused pieces": any(each.type == each.UNUSED for each in proto.pieces),
        }
        return [name for name, is_set in settings.items() if is_set]

    def split(self, text: str) -> list[str]:
        if WORD_START not in text or not self.is_lossless:
            return self._processor.encode(text, out_type=str)
        # SentencePiece would take its `▁` for a space.
        first, *others = text.split(WORD_START)
        pieces = self.split(first) or [WORD_START] * self.marks_starts
        for part in others:
            pieces += [
                *(f"<0x{byte:02X}>" for byte in WORD_START.encode()),
                *self._midline.encode(part, out_type=str),
            ]
        return pieces

    def join(self, pieces: Sequence[str]) -> str:
        """The text of `pieces`. Unlike SentencePiece's decoder, it keeps `<unk>` as it is spelt."""
        spelt = (
            bytes.fromhex(piece[3:5])
            if _BYTE_PIECE.fullmatch(piece)
            else piece.replace(WORD_START, " ").encode()
            for piece in pieces
        )
        text = b"".join(spelt).decode(errors="replace")
        return text.removeprefix(" ") if self.is_lossless and self.marks_starts else text

    def merges(self) -> list[tuple[str, str]]:
        """A BPE model's merges by priority: SentencePiece joins the pair that gives the best score."""
        scores = self.scores
        splits = (
            (piece[:at], piece[at:])
            for piece in sorted(scores, key=lambda each: -scores[each])
            for at in range(len(piece) - 1, 0, -1)
        )
        return [(left, right) for left, right in splits if left in scores and right in scores]

    @cached_property
    def _midline(self) -> Any:
        import sentencepiece

        proto = copy.deepcopy(self._proto)
        proto.normalizer_spec.add_dummy_prefix = False
        return sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())

    @property
    def kind(self) -> str:
        """`unigram`, `bpe`, `word` or `char`."""
        spec = self._proto.trainer_spec
        return spec.ModelType.Name(spec.model_type).lower()

    def training_options(self) -> dict[str, Any]:
        """What the model was trained with, under the recipe's names."""
        spec = self._proto.trainer_spec
        return {
            "model_type": self.kind,
            "character_coverage": round(spec.character_coverage, 6),
            "byte_fallback": spec.byte_fallback,
            "user_defined_symbols": list(spec.user_defined_symbols),
        }

    def sample(self, text: str, nbest: int, alpha: float, random: Random) -> list[str]:
        """A random split, drawn from `random` alone: SentencePiece's sampler cannot be seeded."""
        if self._is_unigram and nbest > 1 and WORD_START not in text:
            return self._sample_among_best(text, nbest, alpha, random)
        pieces = []
        for run in self._runs(self.split(text)):
            if isinstance(run, list):
                pieces += run
            elif self._is_unigram:
                pieces += self._lattice.sample(run, alpha, random)
            else:
                pieces += _drop_merges(run, self.scores, alpha, random)
        return pieces

    def _sample_among_best(self, text: str, nbest: int, alpha: float, random: Random) -> list[str]:
        splits = self._processor.nbest_encode(text, nbest_size=nbest, out_type=str)
        # Pieces with no score (unknown, bytes, symbols) are the same in every split.
        scores = [sum(self.scores.get(piece, 0.0) for piece in split) for split in splits]
        best = max(scores)
        return random.choices(splits, [math.exp(alpha * (score - best)) for score in scores])[0]

    def _runs(self, pieces: list[str]) -> Iterable[str | list[str]]:
        """Words that may be split anew, as text, between lists of pieces that must stay as they are."""
        for is_ordinary, run in groupby(pieces, key=self.scores.__contains__):
            if not is_ordinary:
                yield list(run)
            elif self._splits_at_spaces:
                yield from re.findall(f"{WORD_START}?[^{WORD_START}]+|{WORD_START}", "".join(run))
            else:
                yield "".join(run)

    @cached_property
    def _proto(self) -> Any:
        from sentencepiece import sentencepiece_model_pb2

        return sentencepiece_model_pb2.ModelProto.FromString(self.serialized)

    @cached_property
    def _is_unigram(self) -> bool:
        return self.kind == "unigram"

    @cached_property
    def scores(self) -> dict[str, float]:
        """Of the ordinary pieces."""
        return {piece.piece: piece.score for piece in self._proto.pieces if piece.type == piece.NORMAL}

    @cached_property
    def _splits_at_spaces(self) -> bool:
        return not any(WORD_START in piece[1:] for piece in self.scores)

    @cached_property
    def _lattice(self) -> "_Lattice":
        return _Lattice(self.scores)


def train_subword_model(
    texts: Iterable[str],
    *,
    size: int,
    model_type: str,
    character_coverage: float | None,
    byte_fallback: bool | None,
    symbols: Sequence[str],
    marks_starts: bool = True,
) -> SubwordModel:
    """Trains a model of at most `size` pieces. Raises ValueError with SentencePiece's reason."""
    import sentencepiece

    has_bytes = size >= _MIN_SIZE_WITH_BYTES if byte_fallback is None else byte_fallback
    model, is_lossless = io.BytesIO(), model_type != "word"
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=model,
            vocab_size=size,
            hard_vocab_limit=False,
            model_type=model_type,
            character_coverage=character_coverage or (0.9999 if has_bytes else 1),
            byte_fallback=has_bytes,
            normalization_rule_name="identity",
            remove_extra_whitespaces=not is_lossless,
            allow_whitespace_only_pieces=is_lossless,
            add_dummy_prefix=marks_starts or not is_lossless,
            user_defined_symbols=list(symbols),
            control_symbols=[NEWLINE],
            unk_id=0,
            pad_id=1,
            bos_id=2,
            eos_id=3,
            # The order of its sums follows the number of threads, so that must not follow the machine.
            num_threads=4,
            minloglevel=2,
        )
    except RuntimeError as error:
        raise ValueError(_reason(str(error))) from error
    proto = SubwordModel(model.getvalue())._proto
    if is_lossless:
        proto.normalizer_spec.name = _LOSSLESS
    return SubwordModel(proto.SerializeToString())


def _reason(message: str) -> str:
    """SentencePiece's advice on a size names a flag that trainkit lacks."""
    if sizes := _TOO_FEW_PIECES.search(message):
        return f"the text's characters and the special tokens need {sizes[2]} pieces, not {sizes[1]}"
    return message.rpartition("] ")[2].strip() or message


class _Lattice:
    """Samples a unigram split with probability proportional to exp(alpha x its pieces' total score)."""

    def __init__(self, scores: Mapping[str, float]) -> None:
        self._scores = scores
        self._longest = max(map(len, scores))
        self._choices = lru_cache(maxsize=8192)(self._choices_at_each_end)

    def sample(self, word: str, alpha: float, random: Random) -> list[str]:
        choices = self._choices(word, alpha)
        pieces, end = [], len(word)
        while end:
            candidates, cumulative = choices[end]
            piece = candidates[bisect(cumulative, random.random() * cumulative[-1], hi=len(candidates) - 1)]
            pieces.append(piece)
            end -= len(piece)
        return pieces[::-1]

    def _choices_at_each_end(self, word: str, alpha: float) -> dict[int, _Choices]:
        """For each prefix: the pieces that can end it, with the running sum of their weights."""
        log_totals = {0: 0.0}
        choices = {}
        for end in range(1, len(word) + 1):
            log_weights = {
                word[start:end]: log_totals[start] + alpha * self._scores[word[start:end]]
                for start in range(max(0, end - self._longest), end)
                if start in log_totals and word[start:end] in self._scores
            }
            if log_weights:
                top = max(log_weights.values())
                cumulative = list(accumulate(math.exp(weight - top) for weight in log_weights.values()))
                log_totals[end] = top + math.log(cumulative[-1])
                choices[end] = (list(log_weights), cumulative)
        return choices


def _drop_merges(word: str, scores: Mapping[str, float], dropout: float, random: Random) -> list[str]:
    """Byte-pair encoding in which each merge, when its turn comes, is skipped with chance `dropout`."""
    pieces = list(word)
    skipped: set[tuple[int, int, int]] = set()
    while True:
        bounds = list(accumulate(map(len, pieces), initial=0))
        merges = [
            (scores[pieces[index] + pieces[index + 1]], -index)
            for index in range(len(pieces) - 1)
            if pieces[index] + pieces[index + 1] in scores and tuple(bounds[index : index + 3]) not in skipped
        ]
        if not merges:
            return pieces
        index = -max(merges)[1]
        if random.random() < dropout:
            skipped.add((bounds[index], bounds[index + 1], bounds[index + 2]))
        else:
            pieces[index : index + 2] = [pieces[index] + pieces[index + 1]]
