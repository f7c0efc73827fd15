"""`trainkit.evaluate_tasks`: scores a stored model on tasks of lm-evaluation-harness."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

from trainkit.api.models import load_model, overflow_cause
from trainkit.config.loading.document import Document, Origin
from trainkit.config.loading.loader import validate
from trainkit.config.sections.inference import InferenceConfig
from trainkit.errors import UserError
from trainkit.formats.opening import open_model

logger = logging.getLogger(__name__)

_DECODING_KEYS = "chat", "system_prompt", "batch_size", "batch_type", "seed"


def evaluate_tasks(
    model: str | PathLike[str],
    tasks: Sequence[str],
    *,
    limit: int | None = None,
    include_path: str | PathLike[str] | None = None,
    num_fewshot: int | None = None,
    base: str | PathLike[str] | None = None,
    backend: str = "auto",
    device: str = "auto",
    compute_dtype: str = "auto",
    **decoding: Any,
) -> dict[str, dict[str, Any]]:
    """Returns `examples`, `num_fewshot` and `scores` for each task and group, and a group's `members`.

    `scores` has the harness's keys, such as `acc,none` and `acc_stderr,none`. `tasks` are names, patterns or
    YAML files, and `include_path` is a folder of your own tasks. `limit` takes each task's first examples.
    A task says how to decode, so `decoding` takes only `chat`, `system_prompt`, `batch_size`, `batch_type`
    and `seed`. The other arguments are those of `predict`.
    """
    _check_arguments(tasks, limit, include_path, num_fewshot)
    config = _decoding_config(decoding)
    if not find_spec("lm_eval"):
        raise UserError("tasks need trainkit's `tasks` extra (`pip install lm-eval`)")
    stored = open_model(model, base, backend).generative("run tasks")
    if config.chat and stored.description.codec.chat is None:
        raise UserError("this model has no chat template; leave out --chat")
    from trainkit.harness.decoding import TaskDecoding
    from trainkit.harness.loading import load_tasks
    from trainkit.harness.model import HarnessModel
    from trainkit.harness.running import check_options, harness_state, run_tasks, set_fewshot
    from trainkit.harness.text import TaskText

    text = TaskText(stored, needs_system_turn=bool(config.system_prompt))
    codec, task_decoding = stored.description.codec, TaskDecoding(stored, text)
    if skipped := ", ".join(each for each in codec.transforms if each != codec.tokenizer_name):
        logger.warning("Tasks run only the model's tokenizer, and not its transforms: %s", skipped)
    with harness_state():
        loaded = load_tasks(tasks, None if include_path is None else Path(include_path))
        set_fewshot(loaded["tasks"], num_fewshot)
        check_options(loaded["tasks"], task_decoding, config)
        if config.chat is None and codec.chat:
            logger.info("Prompts are plain text, as in the harness; --chat applies the model's chat template")
        network = load_model(stored, device, compute_dtype)
        harness_model = HarnessModel(network, text, task_decoding, config, overflow_cause(network))
        return run_tasks(harness_model, loaded, config, limit)


def _check_arguments(
    tasks: Sequence[str], limit: int | None, include_path: str | PathLike[str] | None, num_fewshot: int | None
) -> None:
    if isinstance(tasks, str):
        raise UserError("`tasks` is one string; pass a list of names")
    if not tasks or not all(tasks):
        raise UserError("a task's name is missing; list them as in --tasks gsm8k,hellaswag")
    for flag, value, least in (("--limit", limit, 1), ("--num-fewshot", num_fewshot, 0)):
        if value is not None and (type(value) is not int or value < least):
            raise UserError(f"{flag} is {value}; give a whole number of at least {least}")
    if include_path is not None and not Path(include_path).is_dir():
        raise UserError(
            f"--include-path: {include_path} is not a folder; name the one with your tasks' files"
        )


def _decoding_config(choices: dict[str, Any]) -> InferenceConfig:
    """The model's saved `inference:` has no part in it, so `chat` is off unless it is asked for."""
    if key := next((each for each in choices if each not in _DECODING_KEYS), None):
        hint = "leave it out, or set generation_kwargs in a copy of the task"
        raise UserError(
            f"--{key.replace('_', '-')} does not go with --tasks, which say how to decode; {hint}"
        )
    config = validate(Document(Origin(), choices), InferenceConfig)
    if config.given("batch_type") and not config.given("batch_size"):
        raise UserError("--batch-type is the unit of --batch-size; give both, or neither")
    if config.given("seed") and config.seed < 0:
        raise UserError(f"--seed is {config.seed}, but a score must repeat; give one of at least 0")
    return config
