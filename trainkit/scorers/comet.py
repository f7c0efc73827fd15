"""Runs COMET's own `comet-score`, whose package needs other versions of numpy and transformers than ours."""

import json
import logging
import math
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from trainkit.config.sections.metrics import Comet
from trainkit.errors import RewardError, UserError

logger = logging.getLogger(__name__)

# COMET's version of torchmetrics imports pkg_resources, which later versions of setuptools lack.
_INSTALL = 'python -m venv comet-env && comet-env/bin/pip install unbabel-comet "setuptools<81"'
_HINTS = {
    "not supported by COMET": "it could not download the model. Check its name and the connection; a gated"
    " model needs its licence accepted on the hub, and HF_TOKEN",
    "requires -r": "this model needs references, so use it under the metric comet",
    "No module named": f"install it anew: {_INSTALL}",
}
# Lightning would take these to mean that it is one rank of a job.
_LAUNCHER_VARIABLES = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_"),
    *("TORCHELASTIC_", "SLURM_", "OMPI_", "PMI_", "PMIX_"),
)
_SECONDS_BETWEEN_CHECKS = 0.2
_SHOWN_CHARACTERS = 400


def command_of(comet: Comet) -> list[str]:
    """The program and its settings. Raises if it, or a model on disk, is missing."""
    if not (program := shutil.which(os.path.expanduser(comet.program))):  # noqa: PTH111 (Path drops a `./`)
        raise UserError(
            f"{comet.name} needs COMET's own program, and `{comet.program}` is not one that can be found and"
            f" run. It needs an environment of its own:\n  {_INSTALL}\nThen name comet-env/bin/comet-score"
            " with --comet-program, or comet_program in a recipe, or link it into a folder on PATH"
        )
    gpus = int(comet.device == "cuda")
    return [program, f"--model={_model(comet.model)}", f"--batch_size={comet.batch_size}", f"--gpus={gpus}"]


def _model(name: str) -> str:
    """A name on the hub, or a checkpoint. COMET would look for a missing file on the hub."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if not (path.exists() or name.endswith(".ckpt") or name.startswith(("/", ".", "~"))):
        return name
    checkpoint = (path / "checkpoints" / "model.ckpt" if path.is_dir() else path).absolute()
    if checkpoint.suffix != ".ckpt" or not checkpoint.is_file():
        hint = "name a .ckpt file, a folder that holds checkpoints/model.ckpt, or a model on the hub"
        raise UserError(f"no COMET checkpoint at {checkpoint}; {hint}")
    return str(checkpoint)


def try_out(comet: Comet) -> None:
    """Scores one line, so that a broken installation or a gated model is found before any long work."""
    logger.info("Trying %s, which COMET downloads if it has to", comet.model)
    try:
        segment_scores(comet, ["Hello."], [["Hallo."]], ["Hallo."])
    except RewardError as error:
        raise UserError(str(error)) from error


def segment_scores(
    comet: Comet,
    sources: Sequence[str],
    systems: Sequence[Sequence[str]],
    references: Sequence[str] | None,
    is_stopped: Callable[[], bool] = lambda: False,
) -> list[list[float]]:
    """[systems][lines], from one start of the program. It is ended if the caller `is_stopped`."""
    command = command_of(comet)
    with TemporaryDirectory(prefix="trainkit-comet-") as name:
        folder = Path(name)
        outputs = [_written(folder / f"system_{number}", each) for number, each in enumerate(systems)]
        command += ["--quiet", "--only_system", f"--to_json={folder / 'scores.json'}"]
        command += ["-s", _written(folder / "sources", sources), "-t", *outputs]
        if references is not None and comet.needs_reference:
            command += ["-r", _written(folder / "references", references)]
        if status := _run(command, folder / "log", is_stopped):
            raise _failure(comet, f"ended with status {status}", folder / "log")
        with suppress(OSError, ValueError, LookupError, TypeError):
            found = json.loads((folder / "scores.json").read_bytes())
            scores = [[float(line["COMET"]) for line in found[each]] for each in outputs]
            if all(len(each) == len(sources) and all(map(math.isfinite, each)) for each in scores):
                return scores
        raise _failure(comet, "did not give each line a finite score", folder / "log")


def _written(path: Path, texts: Sequence[str]) -> str:
    """COMET ends a line at a CR too."""
    lines = (each.replace("\r", " ").replace("\n", " ") for each in texts)
    path.write_bytes("".join(f"{each}\n" for each in lines).encode(errors="replace"))
    return str(path)


def _run(command: list[str], log: Path, is_stopped: Callable[[], bool]) -> int:
    environment = {key: each for key, each in os.environ.items() if not key.startswith(_LAUNCHER_VARIABLES)}
    with log.open("wb") as output:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
            )
        except OSError as error:  # As when its environment has been moved.
            raise RewardError(
                f"{command[0]} does not start ({error.strerror}); {_HINTS['No module named']}"
            ) from error
    try:
        while not is_stopped():
            with suppress(subprocess.TimeoutExpired):
                return process.wait(_SECONDS_BETWEEN_CHECKS)
    finally:
        process.kill()
        process.wait()
    return process.returncode


def _failure(comet: Comet, fault: str, log: Path) -> RewardError:
    last = log.read_text("utf-8", "replace").strip().rpartition("\n")[2][-_SHOWN_CHARACTERS:]
    hint = next((f"; {each}" for sign, each in _HINTS.items() if sign in last), "")
    return RewardError(f"{comet.program} {fault}, with {comet.model}: {last or 'it printed nothing'}{hint}")
