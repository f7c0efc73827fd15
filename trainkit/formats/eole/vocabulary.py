"""eole's vocab.json: the tokens of both sides, and which of them are special."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from trainkit.config.recipe import SpecialTokens
from trainkit.config.tokenizer_options import Side
from trainkit.errors import UserError
from trainkit.storage import read_json
from trainkit.text.vocabulary import Vocabulary, filler

_FILLER = re.compile(r"averyunlikelytoken\d+")
_USUAL = {"unk_token": "<unk>", "pad_token": "<blank>", "bos_token": "<s>", "eos_token": "</s>"}


@dataclass(frozen=True)
class _Content:
    src: list[str]
    tgt: list[str]
    specials: dict[str, str | None] | None = None
    decoder_start_token: str | None = "<s>"


@dataclass(frozen=True)
class EoleVocabulary:
    """`tokens` has the sides that the model has. `start` is empty if the decoder opens with no token."""

    path: Path
    tokens: dict[Side, list[str]]
    specials: dict[str, str]
    start: str

    @classmethod
    def read(cls, path: Path, *, translates: bool) -> "EoleVocabulary":
        try:
            content = TypeAdapter(_Content).validate_python(read_json(path))
        except ValidationError as error:
            fault = "must list the tokens of src and tgt, as eole writes it"
            raise UserError(f"{path}: {fault}; copy the file again") from error
        if not translates and content.src != content.tgt:
            fault = "has one vocabulary for the input and another for the output"
            raise UserError(f"{path}: {fault}, which trainkit does not implement for a language model")
        tokens: dict[Side, list[str]] = (
            {"src": content.src, "tgt": content.tgt} if translates else {"src": content.src}
        )
        specials = {role: token for role, token in (content.specials or _USUAL).items() if token}
        return cls(path, tokens, specials, content.decoder_start_token or "")

    def native(self) -> tuple[dict[Side, Vocabulary], SpecialTokens]:
        specials = self._special_tokens()
        for tokens in self.tokens.values():
            if twice := [token for token, count in Counter(tokens).items() if count > 1]:
                raise UserError(f"{self.path}: lists {twice[0]!r} twice, so its id is ambiguous")
        vocabularies = {
            side: Vocabulary(
                [filler(index) if _FILLER.fullmatch(token) else token for index, token in enumerate(tokens)],
                specials.unk_token,
            )
            for side, tokens in self.tokens.items()
        }
        return vocabularies, specials

    def _special_tokens(self) -> SpecialTokens:
        output = set(self.tokens.get("tgt", self.tokens["src"]))
        end = self.specials.get("eos_token", "")
        start = {"decoder_start_token": self.start} if self.start or "tgt" in self.tokens else {}
        for role, token in ({"eos_token": end} | start).items():
            if token not in output:
                raise UserError(f"{self.path}: its {role}, {token!r}, is not among its tokens")
        # Nothing reads these two, so one that the vocabulary lacks may as well be the end token.
        unread = {role: self.specials.get(role) for role in ("pad_token", "bos_token")}
        return SpecialTokens(
            unk_token=self._unknown_token(end),
            eos_token=end,
            decoder_start_token=self.start,
            **{role: token if token in output else end for role, token in unread.items()},
        )

    def _unknown_token(self, end: str) -> str:
        """Without one, eole gives unknown tokens the id 0."""
        for token in (self.specials.get("unk_token"), _USUAL["unk_token"], *self.tokens["src"][:1]):
            if token and token != end and all(token in tokens for tokens in self.tokens.values()):
                return token
        raise UserError(
            f"{self.path}: has no unk_token that differs from its eos_token, and trainkit needs one"
        )
