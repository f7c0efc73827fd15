"""`init`: copies a shipped recipe, and generates the quickstart's corpus."""

from os import PathLike
from pathlib import Path
from random import Random

from trainkit.config.loading.compose import shipped_folder
from trainkit.errors import UserError
from trainkit.options import guess_or_choices
from trainkit.storage import check_not_existing, write_text

_SMALL = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"

_VALIDATION_SIZE = 500
# Long numbers would crowd out short ones, so each length has its own count.
_NUMBERS_BY_DIGITS = {3: 900, 4: 5000, 5: 8000, 6: 10000}


def spell(number: int) -> str:
    """Spell a number below a million in English words."""
    if number < 20:
        return _SMALL.split()[number]
    if number < 100:
        head, rest = _TENS.split()[number // 10 - 2], number % 10
    elif number < 1000:
        head, rest = f"{spell(number // 100)} hundred", number % 100
    else:
        head, rest = f"{spell(number // 1000)} thousand", number % 1000
    return f"{head} {spell(rest)}" if rest else head


def numbers_corpus() -> dict[str, str]:
    """The quickstart's corpus, digits to words, by file name. No validation number is trained on."""
    random = Random(0)
    numbers = [
        n
        for digits, count in _NUMBERS_BY_DIGITS.items()
        for n in random.sample(range(10 ** (digits - 1), 10**digits), count)
    ]
    random.shuffle(numbers)
    # The hundred smallest are too few to learn from one occurrence per epoch.
    parts = {
        "valid": numbers[:_VALIDATION_SIZE],
        "train": [*numbers[_VALIDATION_SIZE:], *list(range(100)) * 8],
    }
    return {
        f"{part}.{side}": "".join(f"{write(number)}\n" for number in subset)
        for part, subset in parts.items()
        for side, write in (("digits", str), ("words", spell))
    }


def templates() -> dict[str, str]:
    """Each shipped recipe's name, with its first comment."""
    return {name: _heading(path) for name, path in _main_files().items()}


def _main_files() -> dict[str, Path]:
    found = (
        path for name in ("recipe.yaml", "*.sbatch") for path in shipped_folder("recipes").glob(f"*/{name}")
    )
    return {path.parent.name: path for path in sorted(found)}


def _heading(path: Path) -> str:
    return next(line[2:] for line in path.read_text("utf-8").splitlines() if line.startswith("# "))


def init(template: str, folder: str | PathLike[str] | None = None, *, force: bool = False) -> Path:
    """Copy a shipped recipe into `folder`, by default named after it. Returns its main file."""
    known = _main_files()
    if template not in known:
        raise UserError(f"`{template}` is not a shipped recipe; {guess_or_choices(template, known)}")
    source, target = known[template].parent, Path(folder or template)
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
