"""Loads what a recipe names as `FILE.py:NAME`."""

import re
import sys
import traceback
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from trainkit.errors import UserError

NAMED_CODE = re.compile(r"(?P<file>.+\.py):(?P<name>\w+)")


def load_named(named: str) -> Any:
    """Runs the file, once for as long as it does not change."""
    file, _, name = named.rpartition(":")
    if not (path := Path(file)).is_file():
        raise UserError(f"no such file: {path}")
    module = _module(path.resolve(), path.read_bytes())
    if not hasattr(module, name):
        own = [
            key for key, each in vars(module).items() if getattr(each, "__module__", "") == module.__name__
        ]
        raise UserError(f"{path} defines no `{name}`; it has {', '.join(own) or 'no function or class'}")
    return getattr(module, name)


@cache
def _module(path: Path, content: bytes) -> ModuleType:
    spec = spec_from_file_location(f"trainkit_user_{path.stem}_{_module.cache_info().currsize}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = module_from_spec(spec)
    sys.path.append(str(path.parent))  # For the files beside it.
    try:
        exec(compile(content, path, "exec"), vars(module))
    except Exception as error:
        raise UserError(f"cannot load {path}: {describe_failure(error, path)}") from error
    return module


def describe_failure(error: Exception, file: Path) -> str:
    """The error, with the last line of the user's file that it passed through."""
    lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if Path(each.filename) == file]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")
