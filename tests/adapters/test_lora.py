import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import trainkit
from tests.hf_models import load_oracle
from tests.ranks import train_on
from tests.tuning import QLORA, assert_same_logits, our_logits, their_logits, write_published
from trainkit.errors import UserError

SGD = "training={optim: sgd, learning_rate: 0.1, max_grad_norm: 0}"
EVERYTHING = [
    "added_tokens=[Hund]",
    "training={lora_embedding: true, lora_dropout: 0.1, dropout: 0.1, modules_to_save: norm}",
]


def loss_of(model, tokenizer, path):
    """Per token of the replies, one row at a time."""
    total, count = 0, 0
    for row in map(json.loads, path.read_text().splitlines()):
        turns = [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["response"]},
        ]
        start = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"])
        ids = torch.tensor(tokenizer.apply_chat_template(turns)["input_ids"])
        logits = model(input_ids=ids[None]).logits[0]
        total = total + torch.nn.functional.cross_entropy(
            logits[start - 1 : -1], ids[start:], reduction="sum"
        )
        count += len(ids) - start
    return total / count


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("ratio", "dora"), [(1, False), (4, False), (1, True)])
def test_the_updates_are_those_of_peft(tuning, ratio, dora):
    names = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"]
    model = tuning.peft_adapter(
        target_modules=[*names, "embed_tokens"], modules_to_save=["model.norm"], use_dora=dora
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuning.base)
    tuning.train(
        SGD,
        "data.main.path=valid.jsonl",
        "training={train_from: theirs, epochs: 3, batch_size: 3, accum_count: 2}",
        f"training={{lora_plus_ratio: {ratio}, use_dora: {dora}}}",
        f"training={{lora_layers: {names}, lora_embedding: true, modules_to_save: final_norm}}",
    )
    for _ in range(3):
        model.zero_grad()
        loss_of(model, tokenizer, tuning.folder / "valid.jsonl").backward()
        for name, each in model.named_parameters():
            if each.grad is not None:
                each.detach().sub_(0.1 * (ratio if "_B" in name else 1) * each.grad)
    assert_same_logits(our_logits(tuning.run), their_logits(model))
    expected = loss_of(model, tokenizer, tuning.folder / "valid.jsonl").item()
    assert tuning.rows("valid")[-1]["nll"] == pytest.approx(expected, abs=1e-5)


def test_a_new_adapter_changes_nothing_and_a_checkpoint_holds_it_alone(make_tuning):
    tuning = make_tuning(tie_word_embeddings=True)
    tuning.train(*EVERYTHING, "training.learning_rate=1e-30")
    saved = tuning.tensors(part="model")
    assert {name.rpartition(".")[2] for name in saved if "final_norm" not in name} == {
        "lora_A",
        "lora_B",
        "rows",
    }
    assert all(any(name.endswith(each) or each in name for each in saved) for name in tuning.tensors())
    folded = load_file(tuning.export("whole") / "model.safetensors")
    for name, tensor in load_file(tuning.base / "model.safetensors").items():
        torch.testing.assert_close(folded[name][: len(tensor)], tensor, atol=1e-20, rtol=0)
    table = folded["model.embed_tokens.weight"]
    torch.testing.assert_close(table[-1], table[:-1].mean(0))


def test_of_the_tables_only_the_added_rows_move(tuning):
    tuning.train("added_tokens=[Hund]", "training.weight_decay=0.5")
    before, after = load_oracle(tuning.base), load_oracle(tuning.export("whole"))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old, new = before.get_parameter(name), after.get_parameter(name)
        assert new[:-1].equal(old) and (new[-1] - old.mean(0)).abs().max() > 0.01


@pytest.mark.parametrize("overrides", [[], [QLORA], EVERYTHING, ["training.compute_dtype=bf16"]])
def test_evaluate_gives_the_figure_of_the_live_model(tuning, overrides):
    tuning.train(*overrides)
    tolerance = 0.05 if "bf16" in str(overrides) else 1e-5
    live, row = tuning.rows("valid")[-1], trainkit.evaluate(tuning.run, "valid.jsonl")
    assert (row["nll"], row["tokens"]) == (pytest.approx(live["nll"], abs=tolerance), live["tokens"])
    assert row["nll"] < trainkit.evaluate(tuning.base, "valid.jsonl")["nll"] - 0.1


def test_dropout_acts_and_recomputation_changes_no_bit(tuning):
    tuning.train(*EVERYTHING)
    for parts in ("block", "[mha, ffn]", "lora"):
        tuning.train(*EVERYTHING, f"training.use_ckpting={parts}", run=parts)
        tuning.assert_same_run("run", parts)
    tuning.train(*EVERYTHING, "training.lora_dropout=0", run="kept")
    assert tuning.rows("valid", "kept") != tuning.rows("valid")


@pytest.mark.parametrize(
    ("layout", "method"),
    [
        ("zero_stage: 3", EVERYTHING),
        pytest.param("zero_stage: 0", EVERYTHING, marks=pytest.mark.slow),
        pytest.param("zero_stage: 1", EVERYTHING, marks=pytest.mark.slow),
        pytest.param("zero_stage: 2", [QLORA], marks=pytest.mark.slow),
        pytest.param("zero_stage: 3, use_ckpting: block", [QLORA, *EVERYTHING], marks=pytest.mark.slow),
        pytest.param("zero_stage: 3", ["training.lora_layers=layers.1.mlp"], marks=pytest.mark.slow),
        pytest.param("sequence_parallel_size: 2", ["added_tokens=[Hund]", QLORA], marks=pytest.mark.slow),
        pytest.param("sequence_parallel_size: 2, zero_stage: 3", [], marks=pytest.mark.slow),
    ],
)
def test_two_ranks_train_the_same_adapter(make_tuning, layout, method):
    tuning = make_tuning(dtype=torch.bfloat16, tie_word_embeddings=True)
    keys = [SGD, "training.micro_batches_per_step=3", *method]
    tuning.train(*keys, run="alone")
    train_on(2, tuning, *keys, f"training={{{layout}}}")
    tuning.assert_same_curve("alone", "run")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.lora_layers=[q_proj, q_prj]", "`q_prj` matches no layer.*q_proj"),
        ("training.lora_layers=[embed_tokens]", "not a linear layer"),
        ("training.modules_to_save=[score]", "`score` matches no layer"),
        ("training.quant_layers=[fc3]", "quant_type"),
        ("training.train_from=", "train_from"),
        ("model.hidden_size=32", "does not fit the weights.*\n.*hidden_size: 64 -> 32"),
    ],
)
def test_check_refuses(tuning, override, message):
    with pytest.raises(UserError, match=message):
        trainkit.check(tuning.recipe_file, [override])


def test_the_wrong_base_is_refused_and_a_moved_one_is_found(tuning):
    tuning.train("training.train_steps=2")
    adapter, expected = tuning.export("adapter", format="peft"), our_logits(tuning.run)
    shutil.move(tuning.base, "moved")
    with pytest.raises(UserError, match="--base"):
        our_logits(tuning.run)
    write_published(tuning.base, seed=1)
    for attempt in (tuning.train, lambda: our_logits(tuning.run), lambda: our_logits(adapter)):
        with pytest.raises(UserError, match="is not the base that the adapter"):
            attempt()
    assert our_logits(tuning.run, base="moved").equal(expected)
    tuning.train("training.train_from=moved")
    tuning.train("training.train_from=moved", run="straight")
    assert our_logits(tuning.run).equal(our_logits("straight"))


def test_resuming_refuses_another_adapter(tuning):
    tuning.train("training.train_steps=2")
    for override, message in (
        ("lora_rank=8", "has rank 4 and alpha 12"),
        ("use_dora=true", "use_dora does not fit"),
        ("lora_layers=[]", "trains an adapter"),
    ):
        with pytest.raises(UserError, match=message):
            tuning.train(f"training.{override}")
