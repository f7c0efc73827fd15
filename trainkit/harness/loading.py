"""Finds tasks by name, and has the harness load them and their data."""

import difflib
import fnmatch
import logging
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from lm_eval.tasks import TaskManager

from trainkit.errors import UserError

logger = logging.getLogger(__name__)


def load_tasks(names: Sequence[str], include_path: Path | None) -> dict[str, Any]:
    """The harness's `tasks` and `groups`, each by name. A name may be a pattern, or a YAML file."""
    manager = _manager(names, include_path)
    found = dict.fromkeys(each for name in names for each in _matches(name, manager.all_tasks))
    try:
        loaded: dict[str, Any] = manager.load(list(found))
    except MemoryError:
        raise
    except Exception as error:  # A task is a program, and can fail in any way.
        raise _explained(error, ", ".join(names)) from error
    if not loaded["tasks"]:
        raise UserError(f"{', '.join(names)} holds no task; list some under its `task` key")
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False):
            hint = "export the model, and run the task with `lm_eval` in a sandbox"
            raise UserError(f"task {name} runs code that the model writes, which trainkit never does; {hint}")
        if getattr(task, "MULTIMODAL", False):
            raise UserError(f"task {name} has images or audio, and trainkit reads only text; leave it out")
    return loaded


def _manager(names: Sequence[str], include_path: Path | None) -> Any:
    if include_path:
        _warn_of_invalid_files(include_path)
        # Indexing the harness's thousands of files takes seconds. A group may need them, but a task does not.
        own = TaskManager(include_path=include_path, include_defaults=False)
        if set(names) <= {*own.all_subtasks, *own.all_tags}:
            return own
    return TaskManager(include_path=include_path)


def _warn_of_invalid_files(folder: Path) -> None:
    """The harness skips them in silence, and might then run its own task of that name."""
    for path in sorted(folder.rglob("*.yaml")):
        try:
            yaml.compose(path.read_bytes(), yaml.SafeLoader)
        except (OSError, yaml.YAMLError) as error:
            logger.warning("%s is skipped, as it is not valid YAML: %s", path, " ".join(str(error).split()))


def _matches(name: str, known: Sequence[str]) -> list[str]:
    if name in known or (name.endswith(".yaml") and Path(name).is_file()):
        return [name]
    if matches := [each for each in known if fnmatch.fnmatchcase(each, name)]:
        return matches
    close = difflib.get_close_matches(name, known, n=3)
    guess = f"did you mean {' or '.join(close)}? " if close else ""
    hint = "`lm_eval ls tasks` lists the harness's, and --include-path adds the .yaml files of a folder"
    raise UserError(f"there is no task `{name}`; {guess}{hint}")


def _explained(error: Exception, names: str) -> UserError:
    reason = f"{type(error).__name__}: {str(error).strip()}"
    if isinstance(error, ImportError):
        return UserError(f"cannot load {names}, which needs another package ({reason}); install that")
    if any(frame.f_code.co_name == "download" for frame, _ in traceback.walk_tb(error.__traceback__)):
        hint = (
            "check the network and HF_TOKEN, or give a copy of the task local data_files, which are found"
            " from the working directory, and pass its folder as --include-path"
        )
        return UserError(f"cannot fetch the data set of {names} ({reason}); {hint}")
    return UserError(f"cannot load {names} ({reason}); correct the task's YAML file")
