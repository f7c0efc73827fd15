"""`init`: copies a shipped recipe."""

from os import PathLike
from pathlib import Path

from trainkit.api.numbers import numbers_corpus
from trainkit.config.shipped import shipped_folder
from trainkit.config.spelling import did_you_mean
from trainkit.errors import UserError
from trainkit.storage import refuse_to_overwrite, write_text


def templates() -> dict[str, str]:
    """Each shipped recipe's name, with the comment that heads it."""
    recipes = sorted(shipped_folder("recipes").glob("*/recipe.yaml"))
    return {
        path.parent.name: path.read_text("utf-8").partition("\n")[0].removeprefix("# ") for path in recipes
    }


def init(template: str, folder: str | PathLike[str] | None = None, *, force: bool = False) -> Path:
    """Copies a shipped recipe into `folder` (by default, its own name). Returns its `recipe.yaml`."""
    known = templates()
    if template not in known:
        mend = did_you_mean(template, known) or f"choose from {', '.join(known)}"
        raise UserError(f"`{template}` is not a shipped recipe; {mend}")
    source, target = shipped_folder("recipes") / template, Path(folder or template)
    files = {
        path.name: path.read_text("utf-8")
        for path in source.iterdir()
        if path.suffix in (".yaml", ".py", ".md")
    }
    if template == "quickstart":
        files |= numbers_corpus()
    if target.exists() and not target.is_dir():
        raise UserError(f"{target} is a file; name a folder")
    for name in () if force else sorted(files, key=lambda name: name != "recipe.yaml"):
        refuse_to_overwrite(target / name)
    for name, text in files.items():
        write_text(target / name, text)
    return target / "recipe.yaml"
