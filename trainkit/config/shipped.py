"""The fragments and recipes that come with trainkit."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent


def shipped_folder(name: str) -> Path:
    """`configs` or `recipes`: inside an installed wheel, or at the top of a checkout."""
    installed = _PACKAGE / "shipped" / name
    return installed if installed.is_dir() else _PACKAGE.parent / name


def is_fragment(path: Path | None) -> bool:
    return path is not None and path.is_relative_to(shipped_folder("configs"))


def shipped_fragments() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped_folder("configs").rglob("*.yaml"))}
