"""`init`: copies a shipped recipe."""

from os import PathLike
from pathlib import Path

from trainkit.api.numbers import numbers_corpus
from trainkit.config.shipped import shipped_folder
from trainkit.config.spelling import did_you_mean
from trainkit.errors import UserError
from trainkit.storage import check_not_existing, write_text


def templates() -> dict[str, str]:
    """Each shipped template's name, with the comment that heads it."""
    return {name: _heading(path) for name, path in _main_files().items()}


def _main_files() -> dict[str, Path]:
    found = (
        path for name in ("recipe.yaml", "*.sbatch") for path in shipped_folder("recipes").glob(f"*/{name}")
    )
    return {path.parent.name: path for path in sorted(found)}


def _heading(path: Path) -> str:
    return next(line[2:] for line in path.read_text("utf-8").splitlines() if line.startswith("# "))


def init(template: str, folder: str | PathLike[str] | None = None, *, force: bool = False) -> Path:
    """Copies a shipped recipe into `folder` (by default, its own name). Returns its main file."""
    known = _main_files()
    if template not in known:
        hint = did_you_mean(template, known) or f"choose from {', '.join(known)}"
        raise UserError(f"`{template}` is not a shipped recipe; {hint}")
    source, target = shipped_folder("recipes") / template, Path(folder or template)
    files = {
        path.name: path.read_text("utf-8")
        for path in source.iterdir()
        if path.suffix in (".yaml", ".py", ".md", ".sbatch")
    }
    if template == "quickstart":
        files |= numbers_corpus()
    if target.exists() and not target.is_dir():
        raise UserError(f"{target} is a file; name a folder")
    for name in () if force else sorted(files, key=lambda name: name != "recipe.yaml"):
        check_not_existing(target / name)
    for name, text in files.items():
        write_text(target / name, text)
    return target / known[template].name
