"""M2M100's tokenizer: SentencePiece splits the text, and vocab.json numbers the pieces."""

import hashlib
from pathlib import Path
from typing import Any

from trainkit.errors import UserError
from trainkit.tokenization.hf_settings import TokenizerSettings, json_bytes, read_json
from trainkit.tokenization.python_backend import PythonBackend, numbered_added_tokens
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


class M2M100Backend(PythonBackend):
    def __init__(self, folder: Path, settings: TokenizerSettings) -> None:
        self._model, self._vocab = SubwordModel.load(folder / PIECES_FILE), read_json(folder / "vocab.json")
        codes = _LANGUAGES[settings.options.get("language_codes", "m2m100")].split()
        self.languages = {code: len(self._vocab) + i for i, code in enumerate(codes)}
        table = self._vocab | {f"__{code}__": i for code, i in self.languages.items()}
        added = numbered_added_tokens(self._vocab, settings)
        super().__init__(table, added, settings.named["unk_token"].content)
        for code, i in self.languages.items():
            if self._ids[f"__{code}__"] != i or self._tokens[i] != f"__{code}__":
                raise UserError(
                    f"{folder}: id {i} belongs to the language token __{code}__, but the added tokens say "
                    "otherwise; list all languages, in their order, before any other added token"
                )

    def encode(self, text: str) -> list[int]:
        return self._encode(text, self._model.split)

    def decode(self, ids: list[int]) -> str:
        return "".join(self._tokens[i] for i in ids).replace(WORD_START, " ").removeprefix(" ")

    def files(self) -> dict[str, bytes]:
        return {PIECES_FILE: self._model.serialized, "vocab.json": json_bytes(self._vocab)}

    def rules(self) -> Any:
        return [hashlib.sha256(self._model.serialized).hexdigest(), self._unk]
