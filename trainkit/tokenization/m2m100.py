"""M2M100's tokenizer: SentencePiece splits the text, and vocab.json numbers the pieces."""

import hashlib
import re
from pathlib import Path
from typing import Any

from trainkit.errors import UserError
from trainkit.tokenization.hf_settings import AddedToken, TokenizerSettings, json_bytes, read_json
from trainkit.tokenization.sentencepiece import WORD_START, SubwordModel

PIECES_FILE = "sentencepiece.bpe.model"

# No file of a folder need list the languages: their ids follow the vocabulary, in this order.
_LANGUAGES = {
    "m2m100": (
        "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he "
        "hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl "
        "no ns oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh "
        "yi yo zh zu"
    ),
    "wmt21": "en ha is ja cs ru zh de",
}


class M2M100Backend:
    """The counterpart of `TokenizerPipeline` for M2M100, which has no tokenizer.json."""

    start_id = None

    def __init__(
        self, model: SubwordModel, vocab: dict[str, int], codes: str, added: dict[int, AddedToken], unk: str
    ) -> None:
        self._model, self._vocab, self._codes, self._unk = model, vocab, codes, unk
        self.added = dict(sorted(added.items()))
        self.languages = {code: len(vocab) + i for i, code in enumerate(_LANGUAGES[codes].split())}
        self._ids = vocab | {f"__{code}__": i for code, i in self.languages.items()}
        self._ids |= {token.content: i for i, token in added.items()}
        self._tokens = {i: token for token, i in self._ids.items()}
        longest_first = sorted((token.content for token in added.values()), key=len, reverse=True)
        self._added_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @classmethod
    def load(cls, folder: Path, settings: TokenizerSettings) -> "M2M100Backend":
        model, vocab = SubwordModel.load(folder / PIECES_FILE), read_json(folder / "vocab.json")
        added = dict(settings.added)
        taken = vocab | {token.content: i for i, token in added.items()}
        for token in settings.unnumbered():
            added[taken.setdefault(token.content, len(taken))] = token
        codes = settings.options.get("language_codes", "m2m100")
        pieces = cls(model, vocab, codes, added, settings.named["unk_token"].content)
        for code, i in pieces.languages.items():
            if pieces._ids[f"__{code}__"] != i or pieces._tokens[i] != f"__{code}__":
                raise UserError(
                    f"{folder}: id {i} belongs to the language token __{code}__, but the added tokens say "
                    "otherwise; list all languages, in their order, before any other added token"
                )
        return pieces

    def vocabulary(self) -> dict[str, int]:
        return self._ids

    def encode(self, text: str) -> list[int]:
        # Splitting at a group leaves the added tokens at the odd places.
        parts = enumerate(self._added_pattern.split(text))
        pieces = [piece for i, part in parts for piece in ([part] if i % 2 else self._model.split(part))]
        unknown = self._ids[self._unk]
        return [self._ids.get(piece, unknown) for piece in pieces]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        raise UserError("M2M100's tokenizer cannot take conversations; train it on pairs of sentences")

    def decode(self, ids: list[int]) -> str:
        return "".join(self._tokens[i] for i in ids).replace(WORD_START, " ").removeprefix(" ")

    def with_added(self, new: dict[int, AddedToken]) -> "M2M100Backend":
        return M2M100Backend(self._model, self._vocab, self._codes, self.added | new, self._unk)

    def files(self) -> dict[str, bytes]:
        return {PIECES_FILE: self._model.serialized, "vocab.json": json_bytes(self._vocab)}

    def rules(self) -> Any:
        """All that decides how the text between added tokens is split."""
        return [hashlib.sha256(self._model.serialized).hexdigest(), self._unk]
