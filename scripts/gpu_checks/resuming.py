"""Kills `trainkit train` with SIGKILL, resumes it in another process, and compares with an unbroken run."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import trainkit
from gpu_checks.cases import Bench, Case
from gpu_checks.runs import Keys, metrics, saved_tensors, write_recipe
from gpu_checks.small_recipes import DROPOUT, QLORA, RECIPES

_SAVE_STEPS = 4
# With attention dropout, no fused attention kernel is taken.
_FUSED = {"dropout": 0.1, "compute_dtype": "bf16"}


def cases(bench: Bench) -> Iterator[Case]:
    yield _case("translation, fp32", "translation", **DROPOUT)
    yield _case("translation, bf16, fused attention", "translation", **_FUSED)
    yield _case("language, fp32, fused attention", "language", dropout=0.1)
    yield _case("language, fp16, fused attention", "language", dropout=0.1, compute_dtype="fp16")
    yield _case("language, bf16, compiled", "language", **_FUSED, torch_compile=True)
    yield _case("experts, bf16", "experts", **_FUSED)
    optim = "adamw" if bench.device == "webgpu" else "adamw8bit"
    keys = QLORA | _FUSED | {"lora_dropout": 0.1, "optim": optim}
    yield _case(f"qlora, bf16, {optim}", "lora", ("bitsandbytes",), **keys)


def _case(name: str, recipe: str, needs: tuple[str, ...] = (), **keys: Any) -> Case:
    return Case(name, partial(_kill_and_resume, recipe=recipe, keys=keys), needs, seconds=180)


def _kill_and_resume(bench: Bench, recipe: str, keys: Keys) -> None:
    broken, whole = bench.folder / "broken", bench.folder / "whole"
    write = partial(
        write_recipe,
        recipe=RECIPES[recipe](bench),
        device=bench.device,
        save_checkpoint_steps=_SAVE_STEPS,
        **keys,
    )
    killed_at = _train_until_killed(write(broken, train_steps=10_000))
    last = killed_at + _SAVE_STEPS
    for folder in (broken, whole):
        trainkit.train(write(folder, train_steps=last))
    [resumed_at] = (row["step"] for row in metrics(broken, "resume"))
    ours, theirs = saved_tensors(broken, last, "state"), saved_tensors(whole, last, "state")
    tensors = [name for name in sorted(ours | theirs) if not ours[name].equal(theirs[name])]
    rows = zip(_rows(broken), _rows(whole), strict=True)
    steps = [one["step"] for one, other in rows if one != other]
    bench.check(
        resumed_at > 0 and not tensors and not steps,
        f"from step {resumed_at}: {len(tensors)} of {len(ours)} tensors, {len(steps)} rows differ",
        "none",
        killed_at=killed_at,
        resumed_at=resumed_at,
        differing_tensors=tensors,
        differing_steps=steps,
    )


def _train_until_killed(recipe: Path) -> int:
    """Returns the last step that was reported. The kill comes a step or more after the first checkpoint."""
    folder = recipe.parent
    with subprocess.Popen([sys.executable, "-m", "trainkit", "train", "-c", recipe]) as process:
        try:
            while not (
                (folder / "run" / f"step_{_SAVE_STEPS}").exists() and len(metrics(folder)) > _SAVE_STEPS
            ):
                if process.poll() is not None:
                    raise RuntimeError(f"trainkit train ended by itself, with status {process.returncode}")
                time.sleep(0.01)
        finally:
            process.kill()
    return metrics(folder)[-1]["step"]


def _rows(folder: Path) -> list[Keys]:
    return [row | {"tokens_per_second": None} for row in [*metrics(folder), *metrics(folder, "valid")]]
