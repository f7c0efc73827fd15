"""`scoring_debug`: each validation's text, as files that sacreBLEU's command takes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from trainkit.storage import write_text

_FOLDER = "validation"
_SUFFIXES = {"source": "src", "reference": "ref", "prediction": "pred"}


def write_translations(run: Path, step: int, corpus: str, lines: Sequence[Mapping[str, str]]) -> None:
    """Each of `lines` has a `source`, a `reference` and a `prediction`."""
    for key, suffix in _SUFFIXES.items():
        path = run / _FOLDER / f"step_{step}" / f"{quote(corpus, safe='')}.{suffix}"
        write_text(path, "".join(f"{line[key]}\n" for line in lines))


def drop_translations_after(run: Path, last_step: int) -> None:
    for folder in (run / _FOLDER).glob("step_*"):
        step = folder.name.removeprefix("step_")
        if step.isdecimal() and int(step) > last_step:
            for path in [each for suffix in _SUFFIXES.values() for each in folder.glob(f"*.{suffix}")]:
                path.unlink()
            with suppress(OSError):  # It holds other files, which are the user's.
                folder.rmdir()
