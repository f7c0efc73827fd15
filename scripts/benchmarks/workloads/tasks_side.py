"""Runs tasks of lm-evaluation-harness: tasks_side.py TOOL MODEL FOLDER TASK:LIMIT:BATCH_SIZE...

For each task it prints the scores, each request's answer, and the seconds that answering took, which leave
out the loading of model and data. The batch size is for `hf`: trainkit keeps its default.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

Run = Callable[[str, int, int], dict[str, Any]]
"""Takes a task, a limit and a batch size, and returns the scores."""


def with_trainkit(model: str, folder: str) -> tuple[type, Run]:
    import trainkit
    from trainkit.harness.model import HarnessModel

    def run(task: str, limit: int, _batch_size: int) -> dict[str, Any]:
        found = trainkit.evaluate_tasks(model, [task], include_path=folder, limit=limit, compute_dtype="fp32")
        return dict(found[task]["scores"])

    return HarnessModel, run


def with_hf(model: str, folder: str) -> tuple[type, Run]:
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    def run(task: str, limit: int, batch_size: int) -> dict[str, Any]:
        loaded = HFLM(model, dtype="float32", device="cpu", batch_size=batch_size)
        # Its command line would also index all of the harness's own tasks, which trainkit skips here.
        manager = TaskManager(include_path=folder, include_defaults=False)
        found = simple_evaluate(loaded, tasks=[task], limit=limit, task_manager=manager, log_samples=False)
        return dict(found["results"][task])

    return HFLM, run


def timed(method: Callable[..., list[Any]], record: dict[str, Any]) -> Callable[..., list[Any]]:
    def answer(*arguments: Any) -> list[Any]:
        began = time.perf_counter()
        answers = method(*arguments)
        record.update(seconds=time.perf_counter() - began, answers=answers)
        return answers

    return answer


def main(tool: str, model: str, folder: str, *jobs: str) -> None:
    model_class, run = {"trainkit": with_trainkit, "hf": with_hf}[tool](model, folder)
    record: dict[str, Any] = {}
    for name in ("loglikelihood", "generate_until"):
        setattr(model_class, name, timed(getattr(model_class, name), record))
    found = {}
    for task, limit, batch_size in (each.split(":") for each in jobs):
        scores = run(task, int(limit), int(batch_size))
        metrics = {key: each for key, each in scores.items() if "," in key and "_stderr" not in key}
        found[task] = {"scores": metrics, **record}
    print(f"\n{json.dumps(found)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
