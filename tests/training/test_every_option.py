"""One row for each training option that eole has: it sets another value, and checks its own effect."""

import logging
import math
import socket
import time
from functools import partial
from inspect import signature
from itertools import islice

import pytest
import torch

import trainkit
from tests.compiling import counted_compilations
from tests.padded import padded_entropies
from tests.ranks import free_port, on_ranks, train_on
from tests.support import LANGUAGE_MODEL, write_lines
from tests.textbook import (
    PLAIN,
    SCORED,
    Textbook,
    estimator_term,
    prior_term,
    sgd,
    train_prior,
    write_scores,
)
from trainkit.config.sections.training import TrainingConfig
from trainkit.data.workers import Workers
from trainkit.errors import UserError
from trainkit.formats.model_folder import read_model
from trainkit.formats.opening import open_model
from trainkit.kernels import attention
from trainkit.models import block
from trainkit.models.transformer import NativeModel
from trainkit.records import IGNORED, Cursor
from trainkit.training import build

CPU = torch.device("cpu")
QUERY, TABLES = "decoder.layers.0.self_attn.linear_query", {"enc": "encoder", "dec": "decoder"}
# A rate too small to move any weight that is not zero.
STILL = (*PLAIN, "training={train_steps: 1, learning_rate: 1e-30}")
# A large epsilon keeps Adam from blowing rounding errors up.
ADAM = "training={optim: adam, learning_rate: 0.01, adam_eps: 0.001}"
LORA = "training={train_from: base, reset_optim: all, lora_layers: linear_query}"


def follows(*keys, **textbook):
    return lambda project: Textbook(**textbook).assert_matches(project, *keys)


def by(kind, **options):
    return lambda model: kind(model.parameters(), **options)


def adam(**options):
    return by(torch.optim.Adam, **{"lr": 0.01, "eps": 0.001} | options)


def decaying_matrices(model):
    groups = ([each for each in model.parameters() if each.ndim == ndim] for ndim in (2, 1))
    return torch.optim.SGD([{"params": next(groups), "weight_decay": 0.1}, {"params": next(groups)}], lr=0.5)


def rates(keys, *expected):
    def check(project):
        project.train(*PLAIN, f"training={{train_steps: {len(expected)}, {keys}}}")
        assert [row["learning_rate"] for row in project.rows("train")] == pytest.approx(expected)

    return check


def refused(keys, message):
    def check(project):
        with pytest.raises(UserError, match=message):
            project.train(f"training={{{keys}}}")
        assert not project.steps()

    return check


def saves(keys, *expected):
    def check(project):
        project.train("data.valid=", f"training={{{keys}}}")
        assert project.steps() == list(expected)

    return check


def _buckets(project, keys, count):
    with project.stream(f"training={{{keys}}}") as (stream, _):
        return list(islice(stream.buckets(Cursor()), count))


def bucket_sizes(keys, *expected):
    def check(project):
        assert [len(each.content.rows) for each in _buckets(project, keys, len(expected))] == list(expected)

    return check


def batches(keys, holds):
    def check(project):
        (bucket,) = _buckets(project, keys, 1)
        assert holds([bucket.content.rows.batch(rows) for rows in bucket.batches])

    return check


def first_weights(keys, holds):
    def check(project):
        project.train(*STILL, f"training={{{keys}}}")
        assert holds(project.tensors(part="model")["encoder.layers.0.mlp.down_proj.weight"])

    return check


def first_changed_step(keys, step):
    def check(project):
        project.train(*PLAIN, run="plain")
        project.train(*PLAIN, f"training={{{keys}}}")
        pairs = zip(project.rows("train", "plain"), project.rows("train"), strict=True)
        assert [one["loss"] != other["loss"] for one, other in pairs] == [n >= step for n in (1, 2, 3)]

    return check


def drops(keys, function, share):
    """`function` of `Dropout` zeroes about that share of what it is given."""

    def check(project, monkeypatch):
        zeros, real = [], getattr(block.Dropout, function)

        def watched(self, values, *site):
            result = real(self, values, *site)
            zeros.extend([(result == 0)[values != 0]] if self.rate or self.attention_rate else [])
            return result

        monkeypatch.setattr(block.Dropout, function, watched)
        project.train(*PLAIN, f"training={{{keys}}}")
        assert torch.cat(zeros).float().mean().item() == pytest.approx(share, abs=0.03)

    return check


def averages(keys, shares):
    def check(project):
        own = (*PLAIN, f"training={{{keys}}}")
        project.train(*own)
        (average, *history), _ = Textbook().run(project, own)
        for weights, share in zip(history, shares, strict=True):
            average = {name: (1 - share) * average[name] + share * weights[name] for name in average}
        torch.testing.assert_close(project.tensors(part="model"), average, atol=1e-5, rtol=0)

    return check


def _adapt(project, *keys):
    """The adapter's own tensors, the base's, and the two folded together."""
    project.train(*PLAIN, run="base")
    project.train(*PLAIN, LORA, *keys)
    folded = open_model(project.run).weights()
    whole = {name: folded.read(name) for name in folded.meta_tensors}
    return project.tensors(part="model"), project.tensors(run="base", part="model"), whole


def adapts(keys, *modules, rank=2, scale=0.5):
    def check(project):
        adapter, base, whole = _adapt(project, f"training={{{keys}}}")
        assert set(adapter) == {f"{each}.lora_{matrix}" for each in modules for matrix in "AB"}
        for module in modules:
            change = scale * adapter[f"{module}.lora_B"] @ adapter[f"{module}.lora_A"]
            assert len(adapter[f"{module}.lora_A"]) == rank and change.abs().max() > 1e-4
            base[f"{module}.weight"] += change.T if module.endswith("embeddings") else change
        torch.testing.assert_close(whole, base)

    return check


def lora_dropout(project):
    """B starts at zero, so the first loss is the base's whatever is dropped."""
    _adapt(project, "training.lora_dropout=0.5")
    project.train(*PLAIN, LORA, run="plain")
    pairs = zip(project.rows("train", "plain"), project.rows("train"), strict=True)
    assert [one["loss"] == other["loss"] for one, other in pairs] == [True, False, False]


def quantizes(quant_type, levels, block_size):
    def check(project):
        keys = f"training={{lora_layers: generator, quant_layers: {QUERY}, quant_type: {quant_type}}}"
        _, base, whole = _adapt(project, keys)
        changed = {name for name in base if not base[name].equal(whole[name])}
        assert changed == {f"{QUERY}.weight", "generator.weight"}
        original, rounded = (each[f"{QUERY}.weight"].view(-1, block_size) for each in (base, whole))
        largest = original.abs().amax(1, keepdim=True)
        assert len((rounded / largest * 127).round().unique()) <= levels
        assert ((rounded - original).abs() <= largest * 2.5 / levels).all()

    return check


def rounds_in_groups(keys, steps, size):
    def check(project):
        own = f"lora_layers: generator, quant_layers: {QUERY}, quant_type: awq_gemm, {keys}"
        _, base, whole = _adapt(project, f"training={{{own}}}")
        original, rounded = (each[f"{QUERY}.weight"].view(-1, size) for each in (base, whole))
        step = (original.amax(1).clamp(min=0) - original.amin(1).clamp(max=0)) / steps
        assert 0.4 < ((rounded - original).abs() / step[:, None]).max() < 0.6

    return check


def computes_in(keys, activations, weights):
    def check(project, monkeypatch):
        seen = _watch(monkeypatch, attention.PackedAttention, "__call__")
        project.train(*PLAIN, "data.valid=", f"training={{log_attention_entropy: false, {keys}}}")
        assert {query.dtype for _, _, query, *_ in seen} == {activations}
        assert {each.dtype for each in project.tensors(part="model").values()} == {weights}

    return check


def _watch(monkeypatch, owner, name):
    """The arguments of each call from now on."""
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(given) or real(*given, **named))
    return calls


def self_attn_backend(project, monkeypatch):
    asked = _watch(monkeypatch, attention, "packed_attention")
    project.train(*PLAIN, "training.self_attn_backend=pytorch")
    assert not any(sequences.allow_fused for *_, sequences, _ in asked)
    project.train(*PLAIN, run="falls back")
    assert asked[-1][3].allow_fused
    project.assert_same_run("run", "falls back")


def torch_compile(project, monkeypatch):
    with counted_compilations(monkeypatch) as graphs:
        follows("training.torch_compile=true")(project)
    assert graphs


def use_ckpting(project, monkeypatch):
    calls, keys = (
        _watch(monkeypatch, block.MLP, "forward"),
        ("data.valid=", "training.log_attention_entropy=false"),
    )
    project.train(*keys, run="plain")
    once = len(calls)
    project.train(*keys, "training.use_ckpting=ffn")
    assert len(calls) == 3 * once
    project.assert_same_run("run", "plain")


def num_workers(project, monkeypatch):
    project.train(run="none")
    started = _watch(monkeypatch, Workers, "__init__")
    project.train("training.num_workers=1")
    assert any(1 in [each for each in given if isinstance(each, int)] for given in started)
    project.assert_same_run("run", "none")


def prefetch_factor(project, monkeypatch):
    ahead, real = [], build.prefetched

    def watched(steps, count):
        made = []
        for taken, step in enumerate(real((made.append(each) or each for each in steps), count), start=1):
            time.sleep(0.02)
            ahead.append(len(made) - taken)
            yield step

    monkeypatch.setattr(build, "prefetched", watched)
    project.train("training={num_workers: 1, prefetch_factor: 3}")
    assert max(ahead) == 3


def pretrained(side, word):
    def check(project):
        write_lines(project.folder / "vectors.txt", [f"{word} " + " ".join(map(str, range(32)))])
        project.train(*STILL, f"training.pre_word_vecs_{side}=vectors.txt")
        project.train(*STILL, run="plain")
        row = open_model(project.run).description.codec.vocabularies["src" if side == "enc" else "tgt"][word]
        expected = project.tensors(run="plain", part="model")
        expected[f"{TABLES[side]}.embeddings.weight"][row] = torch.arange(32)
        torch.testing.assert_close(project.tensors(part="model"), expected)

    return check


def save_format(project):
    project.train("training.save_format=pytorch")
    (path,) = (project.run / "latest/model").glob("*.pt")
    torch.testing.assert_close(dict(torch.load(path, weights_only=True)), project.tensors(part="model"))


def model_path(project):
    trainkit.train(project.recipe_file, ["training.model_path=some/where else"])
    assert project.steps("some/where else") == [6] and not project.run.exists()


def train_from(project):
    project.train(*PLAIN, run="first")
    project.train(*STILL, "training={train_from: first, reset_optim: all}")
    torch.testing.assert_close(project.tensors(), project.tensors(run="first"))


def reset_optim(project):
    project.train(run="first")
    project.train("training={train_from: first, reset_optim: keep_states, train_steps: 2}")
    assert project.steps() == [2] and project.tensors()["optimizer.generator.bias.step"] == 8


def update_vocab(project):
    project.train(*PLAIN, run="first")
    project.write_pairs("train", [("bird dog dog", "Vogel Vogel Hund")] * 9)
    project.train(*STILL, "data.valid=", "training={train_from: first, reset_optim: all, update_vocab: true}")
    old, new = (open_model(each).description.codec.output_vocabulary for each in ("first", "run"))
    before, now = (project.tensors(run=each, part="model")["generator.weight"] for each in ("first", "run"))
    assert old["Hund"] != new["Hund"] and "Vogel" not in old
    torch.testing.assert_close(
        now[new.ids_of(["Hund", "Vogel"])], torch.stack([before[old["Hund"]], before.mean(0)])
    )


def valid_steps(project):
    project.train("training.valid_steps=4")
    assert [row["step"] for row in project.rows("valid")] == [4, 6]


def valid_batch_size(project, monkeypatch):
    fed = _watch(monkeypatch, NativeModel, "inputs")
    project.train(
        "training={batch_type: sents, batch_size: 1, valid_batch_size: 8, log_attention_entropy: false}"
    )
    assert sorted(batch.rows for _, batch in fed if batch.rows > 1) == [4, 8, 8]


def single_pass(project):
    project.train("training={single_pass: true, train_steps: 0, batch_size: 400}")
    tokens = sum(len(line.split()) + 1 for line in project.lines("train.tgt"))
    assert sum(row["tokens"] for row in project.rows("train")) == tokens


def early_stopping(project):
    project.train(*STILL, "training={train_steps: 9, valid_steps: 1, early_stopping: 2}")
    assert project.steps()[-1] == 3


def early_stopping_criteria(project):
    """Perplexity falls at each step, but accuracy first reaches its best before the last."""
    project.train(
        *PLAIN, "training={learning_rate: 0.002, valid_steps: 1, early_stopping_criteria: accuracy}"
    )
    rows = project.rows("valid")
    best = max(rows, key=lambda row: row["accuracy"])
    assert best is not min(rows, key=lambda row: row["perplexity"])
    assert (project.run / "best").resolve().name == f"step_{best['step']}"


def zero_out_prompt_loss(project):
    project.write_pairs("train", [("a b c", "d e")])
    keys = (LANGUAGE_MODEL[0], "training.zero_out_prompt_loss=true")
    with project.stream(*keys) as (stream, codec):
        labels = next(stream.steps(Cursor(), 1, lambda _: 1)).batches[0].labels
    assert codec.output_vocabulary.tokens_of(labels[labels != IGNORED]) == ["d", "e", "</s>"]


def with_prior(keys, weight, temperature):
    def check(project):
        own = train_prior(project)
        follows(*own, f"training={{{keys}}}", extra=prior_term(project, weight, temperature))(project)

    return check


def with_estimator(keys, *weights):
    def check(project):
        write_scores(project)
        own = (*SCORED, "model.add_estimator=true", f"training={{learning_rate: 0.02, {keys}}}")
        follows(*own, optimizer=sgd(0.02), extra=estimator_term(*weights))(project)

    return check


def score_threshold(project):
    write_scores(project)
    with project.stream(SCORED[0], "training.score_threshold=0.5") as (stream, _):
        kept = len(next(stream.buckets(Cursor())).content.rows)
    assert kept == sum(len(line.split()) >= 4 for line in project.lines("train.src"))


def entropy(keys, combine):
    """`combine` gets the decoder's entropies, by type and layer."""

    def check(project):
        project.write_pairs("train", [("red dog runs beside", "rot Hund rennt")])
        own = (
            *STILL,
            "model.layers=2",
            "training={param_init_method: normal, param_init: 0.3}",
            f"training={{{keys}}}",
        )
        project.train(*own)
        with project.stream(*own) as (stream, _):
            (batch,) = next(stream.steps(Cursor(), 1, lambda _: 1)).batches
        found = padded_entropies(read_model(open_model(project.run), CPU), batch)
        assert project.rows("train")[0]["attention_entropy"] == pytest.approx(combine(found), rel=1e-4)

    return check


def log_attention_entropy(project):
    project.train("training.log_attention_entropy=false")
    project.train(run="logged")
    assert all("attention_entropy" in row for row in project.rows("train", "logged"))
    assert not any("attention_entropy" in row for row in project.rows("train"))
    torch.testing.assert_close(project.tensors(), project.tensors(run="logged"), atol=0, rtol=0)


def world_size(project):
    train_on(2, project, *PLAIN, "training.world_size=2")
    history, _ = Textbook(sizes=(2, 2, 2)).run(project, PLAIN)
    torch.testing.assert_close(project.tensors(part="model"), history[-1], atol=1e-5, rtol=0)


def parallel_mode(project):
    train_on(2, project, *PLAIN, "training={world_size: 2, parallel_mode: tensor_parallel}")
    whole = Textbook().run(project, PLAIN)[0][-1]
    torch.testing.assert_close(project.tensors(part="model"), whole, atol=1e-5, rtol=0)
    assert project.rows("ranks")[0]["parameter_bytes"] < 0.55 * sum(each.nbytes for each in whole.values())


def gpu_verbose_level(project):
    train_on(2, project, "training={world_size: 2, gpu_verbose_level: 1}")
    assert [row["step"] for row in project.rows("ranks")] == [2, 2, 4, 4, 6, 6]


def _train_and_keep_warnings(recipe, keys):
    records, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("trainkit").addHandler(handler)
    trainkit.train(recipe, keys)
    return records


def gpu_backend(project):
    keys = ["training={world_size: 2, gpu_backend: xccl}"]
    said, _ = on_ranks(2, _train_and_keep_warnings, project.recipe_file, keys)
    assert "gpu_backend has no effect on the CPU, where ranks always use gloo" in said


def gpu_ranks(project):
    if torch.accelerator.is_available():
        pytest.skip("this is the refusal of a machine without a GPU")
    refused("gpu_ranks: [0], device: auto", "a GPU was asked for")(project)


def finds_nobody(keys, message):
    """The second node of two, whose first is missing from the port."""

    def check(project):
        port = free_port()
        job = project.start(f"training={{world_size: 2, gpu_ranks: [1], master_port: {port}, {keys}}}")
        assert message.format(port=port) in job.communicate()[1] and job.returncode

    return check


def master_port(project):
    with socket.create_server(("", 0)) as taken:
        port = taken.getsockname()[1]
        job = project.start(f"training={{world_size: 2, master_port: {port}}}")
        assert str(port) in job.communicate()[1] and job.returncode


def _in_stack(name, stack):
    return name.startswith(stack) and ".embeddings." not in name


def _mean(values):
    return sum(values) / len(values)


ROWS = {
    "quant_layers": quantizes("bnb_NF4", 16, 64),
    "quant_type": quantizes("bnb_8bit", 255, 32),
    "w_bit": rounds_in_groups("w_bit: 8", 255, 32),
    "group_size": rounds_in_groups("group_size: 4", 15, 4),
    "lora_layers": adapts(
        "lora_layers: down_proj", *(f"{each}.layers.0.mlp.down_proj" for each in TABLES.values())
    ),
    "lora_embedding": adapts(
        "lora_layers: [], lora_embedding: true", *(f"{each}.embeddings" for each in TABLES.values())
    ),
    "lora_rank": adapts(f"lora_layers: {QUERY}, lora_rank: 5", QUERY, rank=5, scale=1 / 5),
    "lora_alpha": adapts(f"lora_layers: {QUERY}, lora_alpha: 6", QUERY, scale=3),
    "lora_dropout": lora_dropout,
    "optim": follows("training.optim=adadelta", optimizer=by(torch.optim.Adadelta, lr=0.5)),
    "adagrad_accumulator_init": follows(
        "training={optim: adagrad, adagrad_accumulator_init: 0.3}",
        optimizer=by(torch.optim.Adagrad, lr=0.5, initial_accumulator_value=0.3),
    ),
    "adam_beta1": follows(ADAM, "training.adam_beta1=0.5", optimizer=adam(betas=(0.5, 0.999))),
    "adam_beta2": follows(ADAM, "training.adam_beta2=0.6", optimizer=adam(betas=(0.9, 0.6))),
    "adam_eps": follows(ADAM, "training.adam_eps=0.1", optimizer=adam(eps=0.1)),
    "weight_decay": follows("training.weight_decay=0.1", optimizer=decaying_matrices),
    "use_amp": computes_in("compute_dtype: bf16, use_amp: false", torch.bfloat16, torch.bfloat16),
    "learning_rate": follows("training.learning_rate=0.2", optimizer=sgd(0.2)),
    "learning_rate_decay": rates("start_decay_steps: 2, learning_rate_decay: 0.1", 0.5, 0.05, 0.05),
    "start_decay_steps": rates("start_decay_steps: 3", 0.5, 0.5, 0.25),
    "decay_steps": rates("start_decay_steps: 1, decay_steps: 2", 0.25, 0.25, 0.125),
    "decay_method": rates("decay_method: noam", *(0.5 * step / 32**0.5 / 4000**1.5 for step in (1, 2))),
    "warmup_steps": rates("decay_method: rsqrt, warmup_steps: 2", 0.5 / 2**0.5, 0.5 / 2**0.5, 0.5 / 3**0.5),
    "reset_optim": reset_optim,
    "gpu_ranks": gpu_ranks,
    "world_size": world_size,
    "parallel_mode": parallel_mode,
    "gpu_backend": gpu_backend,
    "gpu_verbose_level": gpu_verbose_level,
    "master_ip": finds_nobody("master_ip: 127.0.0.1, timeout: 1", "127.0.0.1:{port}"),
    "master_port": master_port,
    "timeout": finds_nobody("timeout: 2", "within 2 s"),
    "model_path": model_path,
    "self_attn_backend": self_attn_backend,
    "compute_dtype": computes_in("compute_dtype: bf16", torch.bfloat16, torch.float32),
    "torch_compile": torch_compile,
    "param_init": first_weights(
        "param_init_method: uniform, param_init: 0.7", lambda w: 0.69 < w.abs().max() <= 0.7
    ),
    "param_init_method": first_weights(
        "param_init_method: normal",
        lambda w: math.isclose(w.std(), 0.1, rel_tol=0.1) and w.abs().max() > 0.25,
    ),
    "freeze_encoder": follows("training.freeze_encoder=true", frozen=partial(_in_stack, stack="encoder")),
    "freeze_decoder": follows(
        "training.freeze_decoder=true", frozen=partial(_in_stack, stack=("decoder", "generator"))
    ),
    "pre_word_vecs_enc": pretrained("enc", "dog"),
    "pre_word_vecs_dec": pretrained("dec", "grün"),
    "data_type": refused("data_type: audio", "`audio` is not offered"),
    "bucket_size": bucket_sizes("bucket_size: 50", 50, 50),
    "bucket_size_init": bucket_sizes("bucket_size_init: 20", 20, 20),
    "bucket_size_increment": bucket_sizes(
        "bucket_size: 50, bucket_size_init: 20, bucket_size_increment: 20", 20, 40, 50
    ),
    "prefetch_factor": prefetch_factor,
    "save_format": save_format,
    "save_checkpoint_steps": saves("save_checkpoint_steps: 4", 4, 6),
    "keep_checkpoint": saves("save_checkpoint_steps: 1, keep_checkpoint: 2", 5, 6),
    "train_from": train_from,
    "num_workers": num_workers,
    "batch_size": batches("batch_size: 30", lambda all_: 25 < max(len(each.labels) for each in all_) <= 30),
    "batch_size_multiple": batches(
        "batch_size_multiple: 4", lambda all_: sum(each.rows % 4 > 0 for each in all_) <= 1
    ),
    "batch_type": batches(
        "batch_type: sents", lambda all_: sorted(each.rows for each in all_) == [44, *[64] * 4]
    ),
    "normalization": follows(
        "training={normalization: sents, learning_rate: 0.05}", by_rows=True, optimizer=sgd(0.05)
    ),
    "accum_count": follows("training.accum_count=3", sizes=(3, 3, 3)),
    "accum_steps": follows("training={accum_count: [1, 2], accum_steps: [0, 2]}", sizes=(1, 1, 2)),
    "valid_steps": valid_steps,
    "valid_batch_size": valid_batch_size,
    "train_steps": saves("train_steps: 2", 2),
    "single_pass": single_pass,
    "early_stopping": early_stopping,
    "early_stopping_criteria": early_stopping_criteria,
    "max_grad_norm": follows("training.max_grad_norm=0.1", clip=0.1),
    "dropout": drops("dropout: 0.4", "__call__", 0.4),
    "attention_dropout": drops("attention_dropout: 0.25", "on_attention", 0.25),
    "dropout_steps": first_changed_step(
        "dropout: [0, 0.5], attention_dropout: [0, 0], dropout_steps: [0, 2]", 3
    ),
    "label_smoothing": follows("training.label_smoothing=0.2", smoothing=0.2),
    "average_decay": averages("average_decay: 0.76", (9 / 11, 0.76, 0.76)),
    "average_every": averages("average_decay: 0.1, average_every: 2", (0, 9 / 12, 0)),
    "zero_out_prompt_loss": zero_out_prompt_loss,
    "use_ckpting": use_ckpting,
    "update_vocab": update_vocab,
    "lm_prior_model": with_prior("lm_prior_lambda: 1", 1, 1),
    "lm_prior_lambda": with_prior("lm_prior_lambda: 0.3", 0.3, 1),
    "lm_prior_tau": with_prior("lm_prior_lambda: 1, lm_prior_tau: 2.5", 1, 2.5),
    "estim_loss_lambda": with_estimator("estim_loss_lambda: 3", 3, 3, 3),
    "estim_loss_lambda_steps": with_estimator(
        "estim_loss_lambda: [0, 2], estim_loss_lambda_steps: [0, 2]", 0, 0, 2
    ),
    "score_threshold": score_threshold,
    "log_attention_entropy": log_attention_entropy,
    "attention_entropy_types": entropy(
        "attention_entropy_types: [context]", lambda found: _mean(found["context"])
    ),
    "attention_entropy_layers": entropy(
        "attention_entropy_types: [self], attention_entropy_layers: [1]", lambda found: found["self"][1]
    ),
    "attention_entropy_aggregation": entropy(
        "attention_entropy_aggregation: min", lambda found: min(*found["self"], *found["context"])
    ),
}
# Options that eole lacks. Each is tested beside the feature that it belongs to.
OWN_OPTIONS = """allow_tf32 profile profile_layers profile_trace_steps profile_interval
    context_length overlong double_quantize lora_plus_ratio lora_rank_stabilized use_dora
    modules_to_save min_learning_rate warmup_ratio cooldown_ratio tensor_parallel_size
    pipeline_parallel_size pipeline_schedule sequence_parallel_size sequence_parallel
    zero_stage shard_size gradient_bucket_size_mb overlap_comm_compute gradient_compression
    expert_parallel_size device elastic epochs micro_batches_per_step save_checkpoint_minutes
    keep_checkpoint_every keep_best muon_momentum muon_iterations memory_limit deterministic backend
    activation_dropout embedding_dropout router_aux_loss_coef allow_unknown_characters"""
_STARTS_PROCESSES = "world_size parallel_mode gpu_backend gpu_verbose_level master_ip master_port timeout"


def test_every_option_has_a_row():
    assert len(ROWS) == 83
    assert sorted([*ROWS, *OWN_OPTIONS.split()]) == sorted(TrainingConfig.model_fields)
    shown = trainkit.schema()["$defs"]["TrainingConfig"]["properties"]
    assert all("default" in shown[name] for name in ROWS)


@pytest.mark.parametrize(
    "option",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in _STARTS_PROCESSES.split())) for name in ROWS],
)
def test_an_option_has_its_effect(option, request):
    check = ROWS[option]
    check(*map(request.getfixturevalue, signature(check).parameters))
