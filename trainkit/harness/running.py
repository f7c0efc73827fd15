"""Checks that each option takes effect in the tasks, runs them, and collects their scores."""

import logging
import math
import os
import random
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from numbers import Real
from typing import Any

import numpy as np
from lm_eval.evaluator import evaluate

from trainkit.config.sections.inference import InferenceConfig
from trainkit.errors import UserError
from trainkit.harness.decoding import TaskDecoding
from trainkit.harness.model import HarnessModel

logger = logging.getLogger(__name__)

# The harness's defaults, which decide the examples of a few-shot prompt.
_PYTHON_SEED, _OTHER_SEED = 0, 1234
# They give a standard error to about 2%. The harness's 100,000 can take minutes.
_BOOTSTRAP_RESAMPLES = 1000
_ONE_PROCESS = "DISABLE_MULTIPROC"
_NOT_SCORES = "name", "alias", "sample_len", "sample_count"


@contextmanager
def harness_state() -> Iterator[None]:
    """Sets the global state that the harness relies on, and gives the caller's back afterwards."""
    python, numpy, was_set = random.getstate(), np.random.get_state(), _ONE_PROCESS in os.environ
    random.seed(_PYTHON_SEED)
    np.random.seed(_OTHER_SEED)
    # Its bootstrap would fork a process that holds a model and our signal handlers.
    os.environ.setdefault(_ONE_PROCESS, "1")
    try:
        # It prints as it goes, and standard output is for results.
        with redirect_stdout(sys.stderr):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        if not was_set:
            del os.environ[_ONE_PROCESS]


def set_fewshot(tasks: Mapping[str, Any], count: int | None) -> None:
    for name, task in tasks.items():
        own = task.get_config("num_fewshot")
        if count and (own == 0 or task.OUTPUT_TYPE == "loglikelihood_rolling"):
            hint = "leave out --num-fewshot, or run that task apart"
            raise UserError(f"task {name} takes no examples in its prompt; {hint}")
        task.set_config(key="num_fewshot", value=(own or 0) if count is None else count)
        task.set_fewshot_seed(seed=_OTHER_SEED)


def check_options(tasks: Mapping[str, Any], decoding: TaskDecoding, config: InferenceConfig) -> None:
    """Refuses what would be ignored, before any weight is read."""
    if all(each.OUTPUT_TYPE == "loglikelihood_rolling" for each in tasks.values()) and (
        config.chat or config.system_prompt
    ):
        flag = "--chat" if config.chat else "--system-prompt"
        raise UserError(f"{flag} has no effect on the perplexity of running text; leave it out")
    samples, inherited = False, dict[str, Any]()
    for name, task in tasks.items():
        given = task.get_config("generation_kwargs") or {}
        if task.OUTPUT_TYPE == "generate_until":
            params = decoding.params(name, given)
            samples |= params.temperature > 0
            inherited |= decoding.inherited_by(given, params)
    if config.given("seed") and not samples:
        raise UserError("--seed has no effect, as none of these tasks samples; leave it out")
    if decoding.lacking and any(each.OUTPUT_TYPE == "generate_until" for each in tasks.values()):
        logger.warning("Tasks ignore these generation settings of the model: %s", ", ".join(decoding.lacking))
    if inherited:
        settings = ", ".join(f"{key}: {each}" for key, each in inherited.items())
        logger.info("Generating with the model's own %s, as the harness does", settings)


def run_tasks(
    model: HarnessModel, loaded: Mapping[str, Any], config: InferenceConfig, limit: int | None
) -> dict[str, dict[str, Any]]:
    """A row for each task and group. A group comes before its members."""
    try:
        found = evaluate(
            lm=model,
            task_dict=loaded,
            limit=limit,
            bootstrap_iters=_BOOTSTRAP_RESAMPLES,
            log_samples=False,
            system_instruction=config.system_prompt,
            apply_chat_template=bool(config.chat),
            fewshot_as_multiturn=True,
        )
    except Exception as error:
        if isinstance(error, MemoryError) or _arose_in_model(error):
            raise
        fault = f"a task failed ({type(error).__name__}: {error})"
        raise UserError(f"{fault}; check its YAML file against its data, and --num-fewshot") from error
    members = found["group_subtasks"]
    nested = {each for names in members.values() for each in names}

    def tree(name: str) -> list[str]:
        return [name, *(each for member in members.get(name, ()) for each in tree(member))]

    names = (each for name in found["results"] if name not in nested for each in tree(name))
    return {name: _row(name, found) for name in names}


def _arose_in_model(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == HarnessModel.__module__ for frame, _ in frames)


def _row(name: str, found: Mapping[str, Any]) -> dict[str, Any]:
    result = found["results"][name]
    row = {"examples": result.get("sample_len"), "num_fewshot": found["n-shot"].get(name)}
    if members := found["group_subtasks"].get(name):
        row["members"] = list(members)
    scores = {key: _plain(each) for key, each in result.items() if key not in _NOT_SCORES}
    return row | {"scores": scores}


def _plain(value: Any) -> Any:
    """As strict JSON can hold it. The harness has `N/A` for a standard error that it cannot estimate."""
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(_plain, value))
    return None if value is None or value == "N/A" else str(value)
