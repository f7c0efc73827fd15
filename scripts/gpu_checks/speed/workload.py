"""The cases of a training workload: trainkit's variants, a peer on the same batches, and the targets."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

import trainkit
from gpu_checks.cases import Bench, Case, Skipped
from gpu_checks.runs import Keys, metrics, unsaved, write_recipe
from gpu_checks.speed.clock import report_kernels, seconds_of
from trainkit.parallel.timing import peak_bytes

GIB = 2**30
Batches = list[trainkit.Batch]
PeerStep = Callable[[Batches], tuple[torch.Tensor, torch.Tensor]]
"""Makes one update, and returns the loss and the gradient's norm without waiting for them."""

_CASE_SECONDS = 240
_PLAN_TOLERANCE = 0.15
_UNINTERRUPTED = {"compute_dtype": "bf16", "train_steps": 1000, "decay_method": "none", "warmup_ratio": None}


@dataclass(frozen=True)
class Figures:
    """Tokens are the decoder's inputs, without padding. Losses and norms are from the first step on."""

    tokens_per_second: float
    step_seconds: float
    warm_up_seconds: float
    peak_bytes: int
    losses: list[float]
    gradient_norms: list[float]

    def __str__(self) -> str:
        return f"{self.tokens_per_second:,.0f} tokens/s, {self.peak_bytes / GIB:.1f} GiB"


@dataclass(frozen=True)
class Peer:
    """`judge` reports the targets, given trainkit's figures and the peer's."""

    name: str
    start: Callable[[Bench], PeerStep]
    judge: Callable[[Bench, Figures, Figures], None]
    needs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Workload:
    """The first of the `variants`, which are keys of `training:`, is the one that is judged and profiled."""

    name: str
    recipe: Callable[[Bench], Keys]
    variants: Mapping[str, Keys]
    warm_steps: int
    timed_steps: int
    judge: Callable[[Bench, Figures], None] | None = None
    peer: Peer | None = None

    def cases(self, bench: Bench) -> Iterator[Case]:
        """The most telling come first, as a part may run out of time."""
        case = partial(Case, seconds=_CASE_SECONDS, alone=bench.on_cuda)
        (first, keys), *others = self.variants.items()
        yield case(first, partial(self._time_trainkit, keys=keys, is_judged=True))
        if self.peer:
            yield case(self.peer.name, partial(self._time_peer, peer=self.peer), self.peer.needs)
        yield case("phases", partial(self._time_phases, keys=keys))
        for name, keys in others:
            yield case(name, partial(self._time_trainkit, keys=keys, is_judged=False))

    def _write_recipe(self, bench: Bench, keys: Keys) -> Path:
        recipe = self.recipe(bench) | {"report_every": _UNINTERRUPTED["train_steps"]}
        return write_recipe(bench.folder, recipe, bench.device, **_UNINTERRUPTED | keys)

    def _time_trainkit(self, bench: Bench, keys: Keys, is_judged: bool) -> None:
        recipe = self._write_recipe(bench, keys)
        bench.clear_device()
        plan = trainkit.check(recipe)
        steps: list[Batches] = []
        results: list[trainkit.StepResult] = []
        with unsaved(recipe) as trainer:
            batches = trainer.batches()

            def take(count: int) -> None:
                for _ in range(count):
                    steps.append(next(batches))
                    results.append(trainer.step(steps[-1]))

            warm_up, seconds = (
                seconds_of(bench, partial(take, each)) for each in (self.warm_steps, self.timed_steps)
            )
            curve = [each.nll for each in results], [each.grad_norm for each in results]
            figures = self._figures(bench, steps, seconds, warm_up, *curve)
            self._report(bench, figures, plan, None if is_judged else bench.kept(self.name))
            if is_judged:
                bench.keep(self.name, (figures, steps))
                if self.judge:
                    self.judge(bench, figures)
                report_kernels(bench, partial(take, 1), figures.step_seconds)

    def _report(
        self, bench: Bench, figures: Figures, plan: trainkit.Plan, judged: tuple[Figures, object] | None
    ) -> None:
        gain = f", {figures.tokens_per_second / judged[0].tokens_per_second:.2f}x the first" if judged else ""
        bench.measure(f"{figures}{gain}", **vars(figures), parameters=plan["parameters"], fit=plan["fit"])
        planned = sum(plan["memory_bytes"].values())
        error = planned / figures.peak_bytes - 1
        bench.target(
            abs(error) <= _PLAN_TOLERANCE,
            f"{planned / GIB:.1f} GiB, {error:+.0%} from the peak",
            f"within {_PLAN_TOLERANCE:.0%}",
            of="check's memory",
            memory_bytes=plan["memory_bytes"],
        )

    def _time_peer(self, bench: Bench, peer: Peer) -> None:
        """It warms up on all of the batches, so that no kernel that it builds for a shape is timed."""
        if not (kept := bench.kept(self.name)):
            raise Skipped(f"needs the batches of the case `{next(iter(self.variants))}`")
        (ours, steps), step = kept, peer.start(bench)
        results: list[tuple[torch.Tensor, torch.Tensor]] = []
        warm_up = seconds_of(bench, lambda: results.extend(map(step, steps)))
        seconds = seconds_of(bench, lambda: list(map(step, steps[self.warm_steps :])))
        curve = (torch.stack(each).tolist() for each in zip(*results, strict=True))
        figures = self._figures(bench, steps, seconds, warm_up, *curve)
        padding = 1 - _tokens(steps) / sum(
            len(each.target_lengths) * each.target_lengths.max() for own in steps for each in own
        )
        bench.measure(f"{figures}, {padding:.0%} padding", **vars(figures))
        peer.judge(bench, ours, figures)
        report_kernels(bench, partial(step, steps[-1]), figures.step_seconds)

    def _time_phases(self, bench: Bench, keys: Keys) -> None:
        """A run of its own, since the profiler waits for the device after each phase."""
        with unsaved(self._write_recipe(bench, keys | {"profile_interval": 1})) as trainer:
            for _, batches in zip(range(2 * self.warm_steps), trainer.batches(), strict=False):
                trainer.step(batches)
        rows = metrics(bench.folder, "profile")[self.warm_steps :]
        phases = {name: 1000 * fmean(row["seconds"][name] for row in rows) for name in rows[0]["seconds"]}
        ranked, total = sorted(phases, key=lambda name: -phases[name]), sum(phases.values())
        bench.measure(
            ", ".join(f"{name} {phases[name] / total:.0%}" for name in ranked[:3]),
            notes=[f"{phases[name]:9.2f} ms a step  {name}" for name in ranked if phases[name]],
            ms_a_step=phases,
        )

    def _figures(
        self,
        bench: Bench,
        steps: list[Batches],
        seconds: float,
        warm_up: float,
        losses: list[float],
        norms: list[float],
    ) -> Figures:
        if not torch.tensor([losses, norms]).isfinite().all():
            raise ArithmeticError(f"the run is not finite: losses {losses}, gradient norms {norms}")
        speed, peak = _tokens(steps[self.warm_steps :]) / seconds, peak_bytes(torch.device(bench.device))
        return Figures(speed, seconds / self.timed_steps, warm_up, peak, losses, norms)


def judge_speed(bench: Bench, ours: Figures, theirs: Figures, least: float) -> None:
    ratio = ours.tokens_per_second / theirs.tokens_per_second
    bench.target(ratio >= least, f"{ratio:.2f}x", f">= {least:g}x", of="trainkit's speed", ratio=ratio)


def _tokens(steps: list[Batches]) -> int:
    return sum(len(batch.inputs) for batches in steps for batch in batches)
