"""Resolves the paths that a recipe names, and finds any output that would overwrite an input."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from unicodedata import normalize

from trainkit.config.loading.document import Document
from trainkit.config.recipe import Recipe
from trainkit.config.sections.data import PATH_KEYS
from trainkit.config.sections.tokenizers import MODEL_KEYS
from trainkit.config.sections.transforms import PAIR_FILES, SUBWORD_TOKENIZERS
from trainkit.errors import UserError
from trainkit.options import Diagnostic, KeyPath, did_you_mean
from trainkit.user_code import NAMED_CODE

_READ_OR_BUILT: list[KeyPath] = [
    ("src_vocab",),
    ("tgt_vocab",),
    *(("transforms_configs", name, key) for name in SUBWORD_TOKENIZERS for key in MODEL_KEYS),
    ("transforms_configs", "huggingface_tokenize", "path"),
    *(("transforms_configs", name, key) for name, key in PAIR_FILES.items()),
    ("training", "pre_word_vecs_enc"),
    ("training", "pre_word_vecs_dec"),
]
_WRITTEN: list[KeyPath] = [
    ("training", "model_path"),
    ("cache_dir",),
    ("save_data",),
    ("log_file",),
    ("tensorboard_log_dir",),
]
_NAMING_CODE: list[KeyPath] = [
    ("objective", "type"),
    ("objective", "rewards"),
    ("valid_metrics",),
    ("training", "early_stopping_criteria"),
]
# Windows leaves these in folders, hidden by an attribute instead of a leading dot.
_SYSTEM_FILES = ("desktop.ini", "thumbs.db")
_VOCAB = "a vocabulary"
_DATA_SET = re.compile(r"(?:datasets/)?(?!datasets/)(?P<name>\w[\w.-]*/\w[\w.-]*(?:@[\w.-]+)?)", re.ASCII)
# A data set's name may end in a version, such as `-2.5` or `.v2`.
_FILE_SUFFIX = re.compile(r"\.(?!v\d)[a-z]\w*$", re.IGNORECASE)


def files_named(patterns: Iterable[str]) -> list[Path]:
    """Expand files, folders and globs into files: each entry sorted, in the list's order."""
    files = []
    for pattern in patterns:
        if not (found := _matches(pattern)):
            raise UserError(_why_nothing_matches(pattern))
        files += found
    return files


def is_on_hub(pattern: str) -> bool:
    return pattern.startswith("hf://")


def hub_hint(path: Path) -> str | None:
    """How to write a missing path that is spelt like a data set on the hub, such as `openai/gsm8k`."""
    # A recipe's paths are absolute by now, and a missing one starts from the working directory.
    written = path.relative_to(Path.cwd()) if path.is_absolute() and path.is_relative_to(Path.cwd()) else path
    match = _DATA_SET.fullmatch(written.as_posix())
    if not match or _FILE_SUFFIX.search(path.name) or os.path.lexists(path.parent):
        return None
    address = f"hf://datasets/{match['name']}"
    return f"if it is a data set on the hub, write {address}/FILES ({address} alone lists its files)"


def as_on_disk(path: Path) -> Path:
    """`path`, with each existing part in the Unicode normalization form that it has on disk.

    macOS has long stored `é` as two code points, and editors type it as one.
    """
    found = Path()
    for part in path.parts:
        found /= next((each for each in _unicode_forms(part) if os.path.lexists(found / each)), part)
    return found


def _unicode_forms(text: str) -> list[str]:
    return list(dict.fromkeys([text, normalize("NFC", text), normalize("NFD", text)]))


def _matches(pattern: str) -> list[Path]:
    path = as_on_disk(Path(pattern))
    # Unlike Path's methods, these do not raise on a name that is too long or an unreadable folder.
    if os.path.isdir(path):  # noqa: PTH112
        folder, rest = path, "**"
    elif os.path.exists(path):  # noqa: PTH110
        return [path]
    else:
        # An existing folder is taken literally, even with brackets in its name.
        folder = next(filter(os.path.isdir, path.parents), Path(path.anchor))
        rest = str(path.relative_to(folder))
    # Unlike Path.glob, this skips hidden files.
    names = (glob.iglob(each, root_dir=folder, recursive=True) for each in _unicode_forms(rest))  # noqa: PTH207
    found = {folder / name for name in chain.from_iterable(names)}
    return sorted(each for each in found if not each.is_dir() and each.name.lower() not in _SYSTEM_FILES)


def _why_nothing_matches(pattern: str) -> str:
    path = Path(pattern)
    if "://" in pattern:
        return f"{pattern}: only hf:// addresses are read; download the file first"
    if "\\" in pattern:
        return f"no such file: {path}; write / between folders, not \\"
    try:
        os.fsencode(path)
        return _why_not_on_disk(path)
    except UnicodeEncodeError:
        return f"this locale cannot encode the path {path}; set PYTHONUTF8=1"
    except OSError as error:
        return f"cannot read {path}: {error.strerror}"


def _why_not_on_disk(path: Path) -> str:
    if path.is_dir():
        return f"the folder {path} holds no files"
    if glob.has_magic(str(path)):
        hint = "; in a glob, a [ of a file's name is written [[]" if "[" in path.name else ""
        return f"no file matches {path}{hint}"
    guess = (
        did_you_mean(path.name, (each.name for each in path.parent.iterdir()))
        if path.parent.is_dir()
        else hub_hint(path)
    )
    return f"no such file: {path}{f'; {guess}' if guess else ''}"


def recipe_path_keys(document: Document) -> list[KeyPath]:
    corpora = document.get(("data",))
    names = list(corpora) if isinstance(corpora, dict) else []
    return [*(("data", name, key) for name in names for key in PATH_KEYS), *_READ_OR_BUILT, *_WRITTEN]


def anchor_paths(document: Document, keys: Iterable[KeyPath]) -> None:
    """Make paths absolute: from the working directory or, failing that, from the recipe's folder."""
    for path in keys:
        value, written_in = document.get(path), document.origin_of(path).file
        # An output named on the command line belongs where the command runs.
        files = [] if path in _WRITTEN and written_in is None else [written_in, document.root.file]
        folders = [Path.cwd(), *(file.parent for file in files if file)]
        if isinstance(value, list):
            document.get(path[:-1])[path[-1]] = [_anchored(item, folders) for item in value]
        elif value is not None:
            document.get(path[:-1])[path[-1]] = _anchored(value, folders)


def anchor_if_found(document: Document, path: KeyPath) -> None:
    """Make a key's path absolute only if the file exists. Otherwise it is a hub name, or text."""
    written = document.get(path)
    if isinstance(written, list):
        anchor_paths(document, [path])
        both = zip(document.get(path), written, strict=True)
        document.get(path[:-1])[path[-1]] = [new if os.path.exists(str(new)) else old for new, old in both]  # noqa: PTH110
    elif isinstance(written, str) and "\n" not in written and not glob.has_magic(written):
        with suppress(OSError):  # Text may be too long for a file's name.
            anchor_paths(document, [path])
        if not os.path.exists(document.get(path)):  # noqa: PTH110 (Path.exists raises on a long name)
            document.get(path[:-1])[path[-1]] = written


def anchor_code(document: Document) -> None:
    """Makes the paths of the Python files and models of an objective, and of metrics, absolute."""
    anchor_if_found(document, ("objective", "teacher_model_name_or_path"))
    for path in _NAMING_CODE:
        if (value := document.get(path)) is None:
            continue
        files = document.origin_of(path).file, document.root.file
        folders, is_list = [Path.cwd(), *(file.parent for file in files if file)], isinstance(value, list)
        document.get(path[:-1])[path[-1]] = (
            [_anchored_part(each, folders) for each in value] if is_list else _anchored_part(value, folders)
        )


def _anchored_part(value: object, folders: list[Path]) -> object:
    if isinstance(value, str) and (named := NAMED_CODE.fullmatch(value)):
        return f"{_anchored(named['file'], folders)}:{named['name']}"
    if isinstance(value, dict) and isinstance(model := _anchored(value.get("model"), folders), str):
        return value | {"model": model} if os.path.exists(model) else value  # noqa: PTH110
    return value


def _anchored(value: object, folders: list[Path]) -> object:
    if not isinstance(value, str) or not value or "://" in value:
        return value
    relative = os.path.expanduser(value)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    literal = [os.path.abspath(as_on_disk(folder / relative)) for folder in folders]  # noqa: PTH100 (links stay)
    if existing := next(filter(os.path.exists, literal), None):
        return existing
    patterns = (str(Path(glob.escape(str(folder.absolute())), relative)) for folder in folders)
    unescaped = (str(folder.absolute() / relative) for folder in folders)
    return next((each for each in chain(patterns, unescaped) if _matches(each)), literal[0])


def overwritten_inputs(recipe: Recipe, recipe_files: Iterable[Path] = ()) -> Iterator[Diagnostic]:
    # Most outputs are new files, and a corpus may have thousands.
    outputs = [(key, path) for key, path in _outputs(recipe) if os.path.isfile(path)]  # noqa: PTH113
    inputs = [*_inputs(recipe), *(("the recipe", each) for each in recipe_files)] if outputs else []
    for key, output in outputs:
        others = (what for what, path in inputs if _is_same_file(output, path))
        if what := next((each for each in others if not (key.endswith("_vocab") and each == _VOCAB)), None):
            yield Diagnostic(key, f"could write to {output}, which is also {what}; choose another path")


def _outputs(recipe: Recipe) -> Iterator[tuple[str, Path]]:
    yield from (
        (key, Path(path)) for key in ("src_vocab", "tgt_vocab", "log_file") if (path := getattr(recipe, key))
    )
    for name in recipe.training_corpora if recipe.n_sample and recipe.save_data else ():
        yield from (("save_data", recipe.sample_path(name, side)) for side in recipe.sides)


def _inputs(recipe: Recipe) -> Iterator[tuple[str, Path]]:
    for name, corpus in recipe.data.items():
        patterns = (each for listed in corpus.paths.values() for each in listed if not is_on_hub(each))
        with suppress(UserError):  # A missing file is reported by itself.
            yield from ((f"text of corpus {name}", each) for each in files_named(patterns))
    training = recipe.training
    named = {
        _VOCAB: [recipe.src_vocab, recipe.tgt_vocab],
        "a subword model": list(map(recipe.subword_options.model, recipe.sides)),
        "the chat template": [recipe.chat_template],
        "a transform's file": [
            getattr(recipe.transforms_configs.of(name), key) for name, key in PAIR_FILES.items()
        ],
        "a file of word vectors": [training.pre_word_vecs_enc, training.pre_word_vecs_dec],
    }
    yield from ((what, Path(each)) for what, paths in named.items() for each in paths if each)


def _is_same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except (OSError, ValueError):  # A chat template may be text that is not a file's name.
        return False
