"""The three trackers. Each is given all of a run's points at every start, and keeps each point once.

They run in the sender's process, so they are free to set environment variables before their import.
"""

import json
import os
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, Protocol

from trainkit.storage import write_text
from trainkit.training.metrics.trackers.payload import Point

Status = Literal["FINISHED", "FAILED", "KILLED"]

_PROJECT = "trainkit"


@dataclass(frozen=True)
class TrackedRun:
    """`id` is the same at each resume. `folder` is where the run keeps its trackers' files."""

    id: str
    name: str
    recipe: dict[str, Any]
    folder: str


class Backend(Protocol):
    where: str

    def __init__(self, run: TrackedRun) -> None: ...

    def log(self, points: Sequence[Point]) -> None: ...

    def finish(self, status: Status) -> None: ...


class WandB:
    # W&B's own variable for a setting, such as WANDB_X_DISABLE_STATS=false, turns it back on.
    _NOTHING_UNASKED = (
        *(("console", "off"), ("save_code", False), ("disable_code", True), ("disable_git", True)),
        *(("x_disable_meta", True), ("x_disable_stats", True), ("x_disable_machine_info", True)),
        *(("x_save_requirements", False), ("disable_job_creation", True), ("sagemaker_disable", True)),
        *(("host", ""), ("docker", ""), ("program", _PROJECT)),
    )

    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.pop("WANDB_RESUME", None)
        import wandb

        settings = {
            key: off for key, off in self._NOTHING_UNASKED if f"WANDB_{key.upper()}" not in os.environ
        }
        # Each offline folder holds the whole history, so its upload must replace the run, not extend it.
        is_offline = wandb.setup(wandb.Settings(**settings)).settings.mode in ("offline", "dryrun")
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or _PROJECT,
            name=os.environ.get("WANDB_NAME") or run.name,
            id=os.environ.get("WANDB_RUN_ID") or run.id,
            resume=None if is_offline else "allow",
            config=run.recipe,
            allow_val_change=True,
            settings=wandb.Settings(**settings),
        )
        # W&B's own step only goes up, and would drop a validation that follows its step's training row.
        self._run.define_metric("*", step_metric="step")
        self.where = self._run.url or str(Path(self._run.dir).parent)
        # The server tells how many rows it has, and this file which they are. Offline, a start has none.
        self._ledger, count = Path(run.folder, "wandb.sent"), self._run.step
        listed = self._ledger.read_text().splitlines() if self._ledger.exists() else []
        kept = (listed + [""] * count)[:count]
        write_text(self._ledger, "".join(f"{line}\n" for line in kept))
        self._sent = set(kept)

    def log(self, points: Sequence[Point]) -> None:
        new = [each for each in points if json.dumps(each.key) not in self._sent]
        with self._ledger.open("a") as file:
            file.writelines(f"{json.dumps(each.key)}\n" for each in new)
        for point in new:
            self._run.log({"step": point.step, **point.values})

    def finish(self, status: Status) -> None:
        self._run.finish(exit_code=int(status != "FINISHED"))


class MLflow:
    _ID_TAG = "trainkit.id"
    # MLflow's limits on one request, and on a parameter's length.
    _MOST_METRICS, _MOST_PARAMS, _LONGEST = 1000, 100, 6000

    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        # Unlike `mlflow.start_run`, the client adds no tags for the user, the script or the git commit.
        self._client = client = mlflow.MlflowClient()
        found = self._find_or_create(run)
        self._id = found.info.run_id
        self.where = f"run {self._id} in {mlflow.get_tracking_uri()}"
        client.update_run(self._id, status="RUNNING")
        self._log_recipe(run.recipe, found.data)
        self._sent = {
            key: {each.step for each in client.get_metric_history(self._id, key)}
            for key in found.data.metrics
        }

    def _find_or_create(self, run: TrackedRun) -> Any:
        client = self._client
        if given := os.environ.get("MLFLOW_RUN_ID"):
            return client.get_run(given)
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._experiment()
        found = client.search_runs([experiment], f"tags.`{self._ID_TAG}` = '{run.id}'", max_results=1)
        return found[0] if found else client.create_run(experiment, None, {self._ID_TAG: run.id}, run.name)

    def _experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _PROJECT
        if not (found := self._client.get_experiment_by_name(name)):
            try:
                return str(self._client.create_experiment(name))
            except MlflowException:  # Another run of a sweep may have been quicker.
                if not (found := self._client.get_experiment_by_name(name)):
                    raise
        return str(found.experiment_id)

    def _log_recipe(self, recipe: dict[str, Any], stored: Any) -> None:
        """MLflow never changes a parameter, so a value that a resume changes becomes a tag."""
        from mlflow.entities import Param

        values = {self._name(key): text[: self._LONGEST] for key, text in _flattened(recipe)}
        new = (Param(key, text) for key, text in values.items() if key not in stored.params)
        while batch := list(islice(new, self._MOST_PARAMS)):
            self._client.log_batch(self._id, params=batch)
        for key, first in stored.params.items():
            if key in values and values[key] != stored.tags.get(f"changed.{key}", first):
                self._client.set_tag(self._id, f"changed.{key}", values[key])

    def log(self, points: Sequence[Point]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        new = (
            Metric(name, value, now, point.step)
            for point in points
            for key, value in point.values.items()
            if point.step not in self._sent.get(name := self._name(key), ())
        )
        while batch := list(islice(new, self._MOST_METRICS)):
            self._client.log_batch(self._id, metrics=batch)

    def finish(self, status: Status) -> None:
        self._client.set_terminated(self._id, status)

    @staticmethod
    def _name(key: str) -> str:
        """MLflow refuses other characters, and `+` tells chrF++ from chrF."""
        return re.sub(r"[^\w/. -]", "_", key.replace("+", "p"))[:240]


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value)


class Trackio:
    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("TRACKIO_RECORD_PROVENANCE", "0")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        if not (space := os.environ.get("TRACKIO_SPACE_ID")):
            os.environ["HF_HUB_OFFLINE"] = "1"  # Even a local run would ask the hub who the user is.
        import trackio

        # Trackio finds a run by its name, which therefore has to be unique.
        project, name = os.environ.get("TRACKIO_PROJECT") or _PROJECT, f"{run.name}-{run.id[:8]}"
        self._run = trackio.init(
            project,
            name,
            config=run.recipe,
            resume="allow",
            private=True,
            embed=False,
            auto_log_gpu=False,
            auto_log_cpu=False,
            capture_console=False,
        )
        # On a network file system it writes to an inbox, where it would not find the run again.
        self._run.id = run.id
        self._run.config.pop("_Command", None)
        self.where = f"run {name} of project {project}" + (f" in the Space {space}" if space else "")

    def log(self, points: Sequence[Point]) -> None:
        from unittest.mock import patch

        # Every kind of Trackio store drops an entry whose id it has, but `log` offers no way to choose it.
        ids = (uuid.uuid5(uuid.UUID(self._run.id), each.key) for each in points)
        with patch("trackio.run.uuid", SimpleNamespace(uuid4=ids.__next__)):
            for point in points:
                self._run.log(point.values, step=point.step)

    def finish(self, status: Status) -> None:
        self._run.finish()


BACKENDS: dict[str, type[Backend]] = {"wandb": WandB, "mlflow": MLflow, "trackio": Trackio}
