"""Translate a file with CTranslate2: ctranslate2_side.py MODEL SRC OUTPUT BEAM LONGEST TOKENS THREADS."""

import sys
import time
from collections.abc import Callable
from pathlib import Path


def load(folder: Path, threads: int) -> Callable[..., list[str]]:
    """`folder` is an export of a SentencePiece model. The function takes the keys of `translate_batch`."""
    from ctranslate2 import Translator
    from sentencepiece import SentencePieceProcessor

    pieces = SentencePieceProcessor(str(folder / "sentencepiece.src.model"))
    translator = Translator(str(folder), intra_threads=threads)

    def translate(sources: list[str], prefix: str | None = None, **search: int | str) -> list[str]:
        opening = [prefix] if prefix else []
        encoded = [opening + pieces.encode(line, out_type=str) for line in sources]
        return [pieces.decode(each.hypotheses[0]) for each in translator.translate_batch(encoded, **search)]

    return translate


def main(model: str, source: str, output: str, *numbers: str) -> None:
    """Prints the seconds that it took, without loading."""
    # Its converters import these where they are installed, and torch's threads would compete with its own.
    sys.modules.update(torch=None, transformers=None)
    beam_size, longest, batch_tokens, threads = map(int, numbers)
    translate, sources = load(Path(model), threads), Path(source).read_text(encoding="utf-8").splitlines()
    began = time.perf_counter()
    lines = translate(
        sources,
        beam_size=beam_size,
        max_decoding_length=longest,
        batch_type="tokens",
        max_batch_size=batch_tokens,
    )
    print(time.perf_counter() - began)
    Path(output).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
