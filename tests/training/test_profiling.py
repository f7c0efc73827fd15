import json
import signal
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tests.padded import VARIANTS, random_batch, random_model
from tests.ranks import train_on
from trainkit.checkpoint.store import CheckpointStore
from trainkit.config.sections.training import TrainingConfig
from trainkit.data.stream import DataStream
from trainkit.errors import Interrupted
from trainkit.formats.opening import open_model
from trainkit.formats.weights import meta_model
from trainkit.kernels.cross_entropy import Softmax
from trainkit.kernels.dropout import Dropout
from trainkit.models.mlp import MLP
from trainkit.optim.optimizer import Optimizer
from trainkit.parallel import timing
from trainkit.parallel.step_runner import StepRunner
from trainkit.parallel.timing import PHASES
from trainkit.training.engine import Engine
from trainkit.training.metrics import profiler
from trainkit.training.metrics.flops import FlopCounter

PROFILED = "training.profile=true"


@pytest.fixture(autouse=True)
def small_ceiling(monkeypatch):
    monkeypatch.setattr("trainkit.training.metrics.flops._CPU_SIDES", (64,))


@pytest.fixture
def ticks(monkeypatch):
    """A clock that stands still, but for a second in each call that `ticks(owner, name)` names."""
    now = [0.0]
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def tick(*_):
        now[0] += 1

    def in_each_call(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, **named: tick() or real(*given, **named))

    in_each_call.tick = tick
    return in_each_call


def profile_of(project):
    return json.loads((project.run / "profile.json").read_text())


def test_time_goes_to_the_phase_that_spends_it(project, ticks, monkeypatch):
    steps = DataStream.steps
    monkeypatch.setattr(DataStream, "steps", lambda *given: (ticks.tick() or each for each in steps(*given)))
    for owner, name in ((Softmax, "gradient"), (Optimizer, "step"), (Optimizer, "gradient_norm")):
        ticks(owner, name)
    ticks(torch.Tensor, "backward")
    ticks(CheckpointStore, "save")
    project.train(PROFILED, "training.micro_batches_per_step=2")
    profile = profile_of(project)
    spent = {"data": 5, "loss": 10, "backward": 10, "clipping": 5, "optimizer": 5, "saving": 1}
    assert profile["seconds"] == dict.fromkeys(PHASES, 0) | spent
    assert (profile["first_step"], profile["steps"], profile["wall_seconds"]) == (2, 5, 36)
    assert profile["largest_cost"] == "loss"
    assert profile["flops_per_second"] == pytest.approx(profile["flops"] / 35)


@pytest.mark.parametrize(
    "keys",
    [
        (),
        (
            "training.freeze_encoder=true",
            "model.embeddings={freeze_word_vecs_dec: true, freeze_word_vecs_enc: true}",
        ),
    ],
)
def test_each_layer_gets_its_own_time(project, ticks, monkeypatch, keys):
    forward = MLP.forward

    def slow_both_ways(*given):
        ticks.tick()
        output = forward(*given)
        if output.requires_grad:
            output.register_hook(lambda _: ticks.tick() or ticks.tick())
        return output

    monkeypatch.setattr(MLP, "forward", slow_both_ways)
    ticks(Optimizer, "step")
    project.train("training.profile_layers=true", "model.layers=2", *keys)
    backward = {"encoder": 0 if keys else 10, "decoder": 10}
    assert profile_of(project)["layers"] == {
        f"{stack}.layers.{layer}": {"forward": 5, "backward": backward[stack]}
        for stack in backward
        for layer in range(2)
    }


def test_profiling_leaves_the_run_as_it_is(project):
    project.train(run="plain")
    project.train("training={profile_layers: true, profile_interval: 2, profile_trace_steps: 2}")
    project.assert_same_run("run", "plain")
    events = json.loads((project.run / "trace_rank0.json").read_text())["traceEvents"]
    assert [each.get("name") for each in events].count("optimizer") == 2


def test_starting_and_writing_a_trace_are_no_cost_of_the_run(project, ticks):
    ticks(Optimizer, "step")
    for name in ("start", "stop", "export_chrome_trace"):
        ticks(torch.profiler.profile, name)
    project.train(PROFILED, "training.profile_trace_steps=2")
    profile = profile_of(project)
    assert profile["seconds"] == dict.fromkeys(PHASES, 0) | {"optimizer": 5} and profile["wall_seconds"] == 5


@pytest.mark.parametrize(
    ("interval", "advised"), [(100, "recurs is optimizer: a larger"), (2, "save_checkpoint_steps")]
)
def test_the_advice_passes_over_a_cost_that_only_ends_the_run(project, ticks, interval, advised):
    ticks(Optimizer, "step")
    for _ in range(9):
        ticks(CheckpointStore, "save")
    project.train(PROFILED, f"training.save_checkpoint_steps={interval}")
    assert profile_of(project)["largest_cost"] == "saving" and advised in profile_of(project)["advice"]


def test_a_single_step_gives_a_warning_and_no_empty_trace(project, caplog):
    project.train("training={profile_trace_steps: 2, train_steps: 1}")
    assert "No trace is written" in caplog.text and not list(project.run.glob("trace*"))


def test_without_it_no_phase_is_timed(project, monkeypatch):
    monkeypatch.delattr(timing.RunningPhaseTimer, "switch")
    project.train()
    assert not project.rows("profile") and not (project.run / "profile.json").exists()


def test_the_flag_shows_the_table_and_the_advice(project):
    process = project.start("--profile")
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    assert all(f"\n  {name} " in errors for name in PHASES)
    assert f"The largest cost is {profile_of(project)['largest_cost']}: " in errors and "GFLOP/s" in errors


def test_a_run_that_is_stopped_still_gives_its_profile(project, monkeypatch):
    apply = Engine.apply
    monkeypatch.setattr(Engine, "apply", lambda *given: signal.raise_signal(signal.SIGTERM) or apply(*given))
    with pytest.raises(Interrupted):
        project.train(PROFILED)
    assert (profile_of(project)["first_step"], profile_of(project)["steps"]) == (1, 1)


def test_rows_stand_once_after_a_resume(project):
    for steps in (3, 6):
        project.train("training.profile_interval=2", f"training.train_steps={steps}")
    assert [(row["step"], row["steps"]) for row in project.rows("profile")] == [(2, 2), (4, 1), (6, 2)]


@pytest.mark.parametrize(
    "layout",
    [
        "zero_stage: 0",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("zero_stage: 3", "pipeline_parallel_size: 2", "tensor_parallel_size: 2")
        ),
    ],
)
def test_each_rank_has_phases_that_add_up_and_the_arithmetic_counts_once(project, layout):
    keys = ("training={profile_layers: true, profile_interval: 3, micro_batches_per_step: 2}",)
    project.train(*keys, run="alone")
    train_on(2, project, *keys, f"training={{{layout}}}")
    rows, profile = project.rows("profile"), profile_of(project)
    assert [(row["step"], row["rank"]) for row in rows] == [(3, 0), (3, 1), (6, 0), (6, 1)]
    for row in [*rows, *profile["ranks"]]:
        assert min(row["seconds"].values()) >= 0 and row["seconds"]["communication"] > 0
        assert sum(row["seconds"].values()) == pytest.approx(row["wall_seconds"])
    alone = json.loads((project.folder / "alone" / "profile.json").read_text())
    assert profile["flops"] == alone["flops"] and profile["layers"].keys() == alone["layers"].keys()


def test_a_wait_is_communication_only_in_training(monkeypatch):
    now, meter = SimpleNamespace(seconds=0.0), SimpleNamespace(seconds_waiting=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now.seconds))
    clock = timing.RunningPhaseTimer(torch.device("cpu"), meter)
    for name in ("backward", "validation", "saving"):
        with clock.phase(name):
            now.seconds += 5
            meter.seconds_waiting += 2
    assert clock.read() == {"backward": 3, "communication": 2, "validation": 5, "saving": 5, "other": 0}


@pytest.mark.parametrize("variant", ["defaults", "llama"])
def test_the_arithmetic_is_what_torch_counts(variant):
    model = random_model(**VARIANTS[variant])
    batch = random_batch(model, [(5, 7)] * 3)
    with FlopCounterMode(display=False) as counter:
        # Attention is written out here, so torch counts its products, the masked half included.
        hidden = model(batch, Dropout(attention_rate=0.1))
        model.lm_head.cross_entropy(hidden, batch.labels)[0].backward()
    masked = 12 * 2 * 16 * 3 * (7 * 6 // 2)
    assert FlopCounter(model).of(batch) == counter.get_total_flops() - masked


def test_a_frozen_matrix_counts_two_products_and_its_adapter_three(tuning):
    tuning.train()
    description = open_model(str(tuning.run)).description
    adapted, plain = meta_model(description), meta_model(open_model(str(tuning.base)).description)
    batch = random_batch(plain, [(1, 1)])
    matrices = [each.weight for each in plain.modules() if isinstance(each, torch.nn.Linear)]
    low_rank = sum(each.numel() for name, each in tuning.tensors(part="model").items() if "lora" in name)
    saved = 2 * sum(each.numel() for each in matrices) - 6 * low_rank
    assert FlopCounter(plain).of(batch) - FlopCounter(adapted).of(batch) == saved


@pytest.mark.parametrize(
    ("phase", "keys", "has_units", "named"),
    [
        ("data", {"num_workers": 0}, False, "num_workers=1"),
        ("backward", {"use_ckpting": ["ffn"]}, True, "use_ckpting"),
        ("backward", {}, True, "compute_dtype=bf16"),
        ("backward", {}, False, "torch_compile"),
        ("forward", {"compute_dtype": "bf16"}, False, "compute_dtype=fp32"),
        ("forward", {"torch_compile": True}, False, "world_size"),
        ("communication", {"zero_stage": 3}, False, "zero_stage=2"),
    ],
)
def test_the_advice_is_an_option_that_is_not_taken_yet(monkeypatch, phase, keys, has_units, named):
    monkeypatch.setattr(profiler, "has_bf16_units", lambda _: has_units)
    assert named in profiler.advice_for(phase, TrainingConfig(**keys), torch.device("cpu"))


def test_no_value_is_read_back_between_a_steps_passes(project, monkeypatch):
    """On an accelerator, each such read would wait for all that is queued."""
    seen, run = set(), StepRunner._run

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, given=(), named=None):
            seen.add(operation.overloadpacket.__name__)
            return operation(*given, **named or {})

    def noted(*given):
        with Noting():
            run(*given)

    monkeypatch.setattr(StepRunner, "_run", noted)
    project.train("training={micro_batches_per_step: 2, train_steps: 1, label_smoothing: 0.1}")
    assert "mm" in seen and not seen & {"_local_scalar_dense", "nonzero", "masked_select", "equal"}
