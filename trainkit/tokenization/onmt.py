"""OpenNMT's Tokenizer, with sampling that follows a seed."""

import re
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from random import Random
from typing import Any

from trainkit.config.sections.tokenizers import OnmtTokenizeConfig, Side
from trainkit.errors import UserError
from trainkit.readers.words import NEWLINE
from trainkit.tokenization.bpe import Merges
from trainkit.tokenization.sentencepiece import SubwordModel

CASE_TOKENS = ("｟mrk_case_modifier_C｠", "｟mrk_begin_case_region_U｠", "｟mrk_end_case_region_U｠")

_SEEDING = threading.Lock()
_BYTE_PIECES = re.compile(r"(?:<0x[0-9A-F]{2}>)+")
_PLACEHOLDER_ENDS = re.compile("([｟｠])")

# GPT-2 writes a printable byte as itself, and the others, in their order, from U+0100 on.
_UNPRINTABLE = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
_TO_PRINTABLE = {byte: 256 + place for place, byte in enumerate(_UNPRINTABLE)}
_TO_BYTES = {chr(_TO_PRINTABLE.get(byte, byte)): bytes([byte]) for byte in range(256)}
_PRINTED_BREAK = chr(_TO_PRINTABLE[ord("\n")])


class OnmtTokenizer:
    """One side's tokenizer."""

    def __init__(self, options: OnmtTokenizeConfig, side: Side, model: SubwordModel | Merges | None) -> None:
        arguments, (nbest, alpha) = options.arguments(side), options.sampling(side)
        if options.samples(side):
            is_bpe = isinstance(model, Merges)
            arguments |= {"bpe_dropout": alpha} if is_bpe else {"sp_nbest_size": nbest, "sp_alpha": alpha}
        listed = tuple(
            (key, tuple(each) if isinstance(each, list) else each) for key, each in arguments.items()
        )
        self._tokenizer = _library_tokenizer(listed, model)
        self._samples = options.samples(side)
        self._spells_bytes = options.gpt2_pretok
        self._has_byte_pieces = isinstance(model, SubwordModel)
        # Most SentencePiece models would turn a real line break into a space.
        self._takes_breaks = self._spells_bytes or (
            isinstance(model, SubwordModel) and bool(model.split("\n"))
        )

    def split(self, text: str, random: Random | None) -> list[str]:
        text = text.replace(NEWLINE, "\n") if self._takes_breaks else text
        if not self._spells_bytes:
            return self._tokens(text, random)
        # As in eole, whose models must get the same tokens: two line breaks are never one token.
        tokens = self._tokens(_printable(text), random)
        return [each for token in tokens for each in (token if token == 2 * _PRINTED_BREAK else [token])]

    def _tokens(self, text: str, random: Random | None) -> list[str]:
        try:
            if not (random and self._samples):
                return self._tokenizer(text, training=False)
            import pyonmttok

            # The library seeds a generator once for each thread, so only a new thread takes a new seed.
            with _SEEDING, ThreadPoolExecutor(1) as thread:
                pyonmttok.set_random_seed(random.getrandbits(31))
                return thread.submit(self._tokenizer, text, training=True).result()
        except (ValueError, RuntimeError) as error:
            raise UserError(f"onmt_tokenize cannot split {text[:60]!r}: {error}") from error

    def join(self, tokens: Sequence[str]) -> str:
        if self._spells_bytes:
            spelt = (_TO_BYTES.get(each) or each.encode() for each in "".join(tokens))
            return b"".join(spelt).decode(errors="replace")
        text = self._tokenizer.detokenize(list(tokens))
        return _BYTE_PIECES.sub(_decoded_bytes, text) if self._has_byte_pieces else text


def _printable(text: str) -> str:
    """The brackets of a placeholder stay, so that the library still knows it for one."""
    parts = _PLACEHOLDER_ENDS.split(text)
    parts[::2] = [part.encode().decode("latin-1").translate(_TO_PRINTABLE) for part in parts[::2]]
    return "".join(parts)


def _decoded_bytes(pieces: re.Match[str]) -> str:
    return bytes.fromhex(pieces[0].replace("<0x", "").replace(">", "")).decode(errors="replace")


@lru_cache(maxsize=4)  # Each corpus has a separate pipeline, and all need the same two tokenizers.
def _library_tokenizer(arguments: tuple[tuple[str, Any], ...], model: SubwordModel | Merges | None) -> Any:
    try:
        import pyonmttok
    except ImportError as error:
        hint = "install trainkit's `onmt` extra (`pip install pyonmttok`)"
        raise UserError(f"the transform onmt_tokenize needs pyonmttok; {hint}") from error
    with tempfile.TemporaryDirectory() as folder:
        path, files = Path(folder, "model"), {}
        if model:
            path.write_bytes(model.serialized)
            files["bpe_model_path" if isinstance(model, Merges) else "sp_model_path"] = str(path)
        try:
            return pyonmttok.Tokenizer(**dict(arguments), **files)
        except (ValueError, RuntimeError) as error:
            raise UserError(
                f"transforms_configs.onmt_tokenize: pyonmttok refuses these options: {error}"
            ) from error
