"""Translate a file with CTranslate2: ctranslate2_side.py MODEL SRC OUTPUT BEAM LONGEST TOKENS THREADS."""

import sys
from pathlib import Path


def translate(
    folder: Path, sources: list[str], *, threads: int, prefix: str | None = None, **search: int | str
) -> list[str]:
    """`folder` is an export of a SentencePiece model, and `search` has the keys of `translate_batch`."""
    from ctranslate2 import Translator
    from sentencepiece import SentencePieceProcessor

    pieces = SentencePieceProcessor(str(folder / "sentencepiece.src.model"))
    opening = [prefix] if prefix else []
    encoded = [opening + pieces.encode(line, out_type=str) for line in sources]
    results = Translator(str(folder), intra_threads=threads).translate_batch(encoded, **search)
    return [pieces.decode(each.hypotheses[0]) for each in results]


def main(model: str, source: str, output: str, *numbers: str) -> None:
    # Its converters import these where they are installed, which a server would not wait for.
    sys.modules.update(torch=None, transformers=None)
    beam_size, longest, batch_tokens, threads = map(int, numbers)
    lines = translate(
        Path(model),
        Path(source).read_text(encoding="utf-8").splitlines(),
        threads=threads,
        beam_size=beam_size,
        max_decoding_length=longest,
        batch_type="tokens",
        max_batch_size=batch_tokens,
    )
    Path(output).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
