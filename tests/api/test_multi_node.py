"""`MultiNodeTrainer` against a textbook loop in one process, on a module that trainkit knows nothing of."""

import os

import pytest
import torch
from torch import nn

from tests.marks import slow
from tests.ranks import on_ranks
from trainkit import MultiNodeConfig, MultiNodeTrainer, UserError

RANKS, PASSES, STEPS = 3, 2, 4


class Tagger(nn.Module):
    """It has a tied table, a frozen layer, a head that only some batches use, and fewer rows than ranks."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 8)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(8, 2, 10, 0.0, "gelu", batch_first=True) for _ in range(2)
        )
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.rare, self.output = nn.Linear(8, 1), nn.Linear(8, 11)
        self.output.weight = self.table.weight
        self.register_buffer("shift", torch.randn(8))

    def forward(self, tokens, uses_rare):
        hidden = self.frozen(self.table(tokens)) + self.shift
        for layer in self.layers:
            hidden = layer(hidden)
        loss = nn.functional.cross_entropy(self.output(hidden).flatten(0, 1), tokens.roll(1, 1).flatten())
        return loss + self.rare(hidden).square().mean() if uses_rare else loss


def built(kind, seed=0):
    """The optimizer has groups, and has already made some state."""
    torch.manual_seed(seed)
    model = Tagger().double()
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [{"params": trained[:5], "lr": 0.02}, {"params": trained[5:]}]
    makers = {
        "sgd": lambda: torch.optim.SGD(groups, lr=0.1, momentum=0.9, weight_decay=0.1),
        "adagrad": lambda: torch.optim.Adagrad(groups, lr=0.1, initial_accumulator_value=0.5),
        "adamw": lambda: torch.optim.AdamW(groups, lr=0.01, eps=0.01),
    }
    return model, makers[kind]()


def loss_of(model, step, rank, index):
    tokens = torch.randint(
        11, (2, 5), generator=torch.Generator().manual_seed(100 * step + 10 * rank + index)
    )
    # Before 2.13, FSDP needs all ranks to use the same parameters.
    return model(tokens, uses_rare=(step, index) == (1, 0) and (rank == 1 or torch.__version__ < "2.13"))


@torch.no_grad()
def clamp(model):
    for each in model.parameters():
        each.clamp_(-1, 1)


def alone(kind, ranks_at=lambda step: RANKS, clip=None):
    model, optimizer = built(kind)
    for step in range(STEPS):
        losses = [
            loss_of(model, step, rank, index) for rank in range(ranks_at(step)) for index in range(PASSES)
        ]
        torch.stack(losses).mean().backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        if clip:
            clamp(model)
    return {name: each.detach() for name, each in model.named_parameters()}


def started(kind, *, bare=False, **keys):
    model, optimizer = built(kind, seed=int(os.environ.get("RANK", 0)) * (not bare))
    trainer = MultiNodeTrainer(MultiNodeConfig(device="cpu", **keys), optimizer)
    trainer.initialize_environment()
    trainer.register_parameters(dict(model.named_parameters()) if bare else model)
    return model, trainer


def whole_step(model, trainer, losses):
    for loss in losses:
        loss().backward()
    trainer.optimizer_step(accumulation_steps=PASSES)


def separate_calls(model, trainer, losses):
    for loss in losses:
        loss().backward()
        trainer.update_gradients({name: each.grad for name, each in model.named_parameters()})
    trainer.synchronize_gradients()
    trainer.apply_gradients(PASSES)


def synchronising_each_pass(model, trainer, losses):
    for loss in losses:
        loss().backward()
        trainer.update_gradients(
            {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}
        )
        trainer.synchronize_gradients()
        trainer.synchronize_gradients()
    trainer.apply_gradients(PASSES)


def overlapping(model, trainer, losses):
    for loss in losses:
        trainer.backward(loss, last=loss is losses[-1])
    with torch.no_grad():
        loss_of(model, 9, 0, 0)  # It must not leave gathered weights that outlive the update.
    trainer.optimizer_step(accumulation_steps=PASSES)


def by_hand(model, trainer, losses):
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for loss in losses:
        gradients = torch.autograd.grad(loss(), list(trained.values()), allow_unused=True)
        trainer.update_gradients(dict(zip(trained, gradients, strict=True)))
        trainer.synchronize_gradients()
    trainer.optimizer_step(accumulation_steps=PASSES)


def clipping(model, trainer, losses):
    for loss in losses:
        (loss() / PASSES).backward()
    trainer.synchronize_gradients()
    with torch.no_grad():
        loss_of(model, 9, 0, 0)
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    trainer.optimizer_step({name: each.grad for name, each in model.named_parameters()})
    clamp(model)


def after_a_discarded_batch(model, trainer, losses):
    (losses[0]() * torch.nan).backward()
    (model if trainer.steps % 2 else trainer.optimizer).zero_grad()
    whole_step(model, trainer, losses)


def assigning(model, trainer, losses):
    trained = [each for each in model.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(sum(loss() for loss in losses), trained, allow_unused=True)
    for parameter, gradient in zip(trained, gradients, strict=True):
        parameter.grad = gradient
    trainer.optimizer_step(accumulation_steps=PASSES)


def run_steps(model, trainer, style, last=STEPS):
    for step in range(trainer.steps, last):
        style(
            model,
            trainer,
            [
                lambda index=index, step=step: loss_of(model, step, trainer.rank, index)
                for index in range(PASSES)
            ],
        )
    return trainer.full_parameters()


CASES = [
    ("sgd", whole_step, False),
    ("sgd", separate_calls, False),
    ("sgd", synchronising_each_pass, False),
    ("sgd", overlapping, False),
    ("sgd", clipping, False),
    ("adagrad", whole_step, False),
    ("adamw", separate_calls, False),
    ("sgd", after_a_discarded_batch, False),
    ("sgd", after_a_discarded_batch, True),
    ("sgd", assigning, True),
    ("sgd", clipping, True),
    ("sgd", synchronising_each_pass, True),
    ("sgd", by_hand, True),
    ("sgd", whole_step, True),
]


def every_case(keys):
    return [run_steps(*started(kind, bare=bare, **keys), style) for kind, style, bare in CASES]


@pytest.mark.parametrize(
    ("size", "keys"),
    [
        (RANKS, {"zero_stage": 3}),
        slow(1, {"zero_stage": 3}),
        *(slow(RANKS, {"zero_stage": stage}) for stage in range(3)),
        slow(4, {"zero_stage": 1, "shard_size": 2}),
    ],
    ids=str,
)
def test_every_way_to_step_equals_one_process(size, keys):
    results = on_ranks(size, every_case, keys)
    for number, (kind, style, bare) in enumerate(CASES):
        expected = alone(kind, lambda _: size, clip=0.5 if style is clipping else None)
        for own in results:
            torch.testing.assert_close(
                own[number],
                expected,
                atol=1e-9,
                rtol=0,
                msg=lambda text, case=(kind, style.__name__, bare): f"{case}: {text}",
            )


def one_leg(keys, step):
    model, trainer = started("adamw", **keys)
    if step:
        loss_of(model, 9, 0, 0).backward()  # Loading must drop it.
        assert trainer.load_checkpoint(f"after-{step - 1}") == {"next": step}
    weights = run_steps(model, trainer, whole_step, last=step + 1)
    if trainer.should_save_checkpoint():
        trainer.save_checkpoint(f"after-{step}", {"next": step + 1})
    trainer._world.control.barrier()
    return weights, trainer.should_save_checkpoint(), trainer.get_memory_usage(), trainer.get_training_stats()


def test_each_stage_loads_another_s_checkpoint_and_reports_its_share(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    legs = [
        (2, {"zero_stage": 0}),
        (3, {"zero_stage": 3}),
        (4, {"zero_stage": 2, "shard_size": 2}),
        (2, {"zero_stage": 1, "gradient_compression": "none"}),
    ]
    whole = 8 * sum(each.numel() for each in Tagger().parameters())
    for step, ((size, keys), savers) in enumerate(zip(legs, (1, 3, 2, 2), strict=True)):
        weights, saves, memory, stats = zip(*on_ranks(size, one_leg, keys, step), strict=True)
        assert saves == (True,) * savers + (False,) * (size - savers)
        assert memory[0]["total"]["parameter_bytes"] == whole * size // savers
        assert memory[0]["nodes"][0]["optimizer_bytes"] > 1.9 * memory[0]["total"]["gradient_bytes"] > 0
        assert [row["rank"] for row in memory[-1]["ranks"]] == list(range(size))
        assert (stats[0]["ranks"], stats[0]["nodes"], stats[0]["steps"]) == (size, 1, step + 1)
        assert stats[0]["bytes_sent"] > 0.4 * whole and stats[0]["compression_ratio"] == 1
    torch.testing.assert_close(weights[0], alone("adamw", lambda step: legs[step][0]), atol=1e-9, rtol=0)


def test_misuse_is_named(tmp_path):
    model, optimizer = built("sgd")
    trainer = MultiNodeTrainer(MultiNodeConfig(device="cpu"), optimizer)
    with pytest.raises(UserError, match="initialize_environment"):
        trainer.register_parameters(model)
    trainer.initialize_environment()
    with pytest.raises(UserError, match="register_parameters"):
        trainer.optimizer_step()
    with pytest.raises(UserError, match="not registered"):
        trainer.register_parameters(model.layers)
    trainer.register_parameters(model)
    with pytest.raises(UserError, match=r"did you mean `rare\.bias`"):
        trainer.update_gradients({"rare.bais": torch.zeros(1)})
    with pytest.raises(UserError, match=r"is \[2\], not \[1\]"):
        trainer.update_gradients({"rare.bias": torch.zeros(2)})
    with pytest.raises(UserError, match="call the trainer's optimizer_step"):
        optimizer.step()
    with pytest.raises(UserError, match="by name, not int"):
        trainer.optimizer_step(2)
    model.frozen.requires_grad_()
    with pytest.raises(UserError, match="was frozen when it was registered"):
        trainer.optimizer_step()
    trainer.save_checkpoint(tmp_path / "saved")
    with pytest.raises(UserError, match="already exists"):
        trainer.save_checkpoint(tmp_path / "saved")
    with pytest.raises(UserError, match="holds the state of SGD, not of AdamW"):
        started("adamw")[1].load_checkpoint(tmp_path / "saved")
    next((tmp_path / "saved" / "state").iterdir()).write_bytes(b"torn")
    with pytest.raises(UserError, match="is damaged"):
        trainer.load_checkpoint(tmp_path / "saved")


def registered(model, stage):
    trainer = MultiNodeTrainer(
        MultiNodeConfig(device="cpu", zero_stage=stage), torch.optim.SGD(model.parameters(), lr=0.1)
    )
    trainer.initialize_environment()
    trainer.register_parameters(model)
    return trainer


def misuse_on_ranks():
    with pytest.raises(UserError, match=r"rank 1 on .* weight .* \[6, 4\], where rank 0 .* \[4, 6\]"):
        registered(nn.Linear(4, 6) if os.environ["RANK"] == "1" else nn.Linear(6, 4), 0)
    with pytest.raises(UserError, match="0 has max_norm"):
        registered(nn.Sequential(nn.Embedding(4, 4, max_norm=1)), 0)
    model = nn.Linear(4, 4)
    taken_early = list(model.parameters())
    trainer = registered(model, 1)
    with pytest.raises(UserError, match="before register_parameters"):
        nn.utils.clip_grad_norm_(taken_early, 1)
    model(torch.ones(4)).sum().backward()
    clamp(model)
    with pytest.raises(UserError, match="copy of weight was changed in place"):
        trainer.optimizer_step()
    return "refused"


def test_what_would_differ_between_layouts_is_refused():
    assert on_ranks(2, misuse_on_ranks) == ["refused"] * 2


def in_place_on_views(stage=None):
    torch.manual_seed(0)
    convolution = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    model = nn.Sequential(convolution, nn.Linear(3, 5), nn.ReLU(inplace=True), nn.Linear(5, 1))
    trainer = registered(model, stage) if stage else None
    model(torch.randn(2, 2, 4, 4)).square().mean().backward()
    if not trainer:
        return {name: (each - 0.1 * each.grad).detach() for name, each in model.named_parameters()}
    trainer.optimizer_step()
    return trainer.full_parameters()


def test_stage_3_takes_strided_weights_and_in_place_activations():
    torch.testing.assert_close(on_ranks(2, in_place_on_views, 3)[1], in_place_on_views())
