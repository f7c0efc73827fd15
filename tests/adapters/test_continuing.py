"""A run whose `train_from` is an adapter starts from that very model."""

import pytest
import yaml

import trainkit
from tests.marks import slow
from tests.tuning import QLORA, assert_same_logits, our_logits

STILL = "training={optim: sgd, learning_rate: 1e-12, train_steps: 1}"


def with_only_the_fragment(tuning):
    recipe = yaml.safe_load(tuning.recipe_file.read_text())
    del recipe["training"]["lora_rank"], recipe["training"]["lora_alpha"]
    tuning.recipe_file.write_text(yaml.safe_dump(recipe))


@pytest.mark.parametrize(
    "keys",
    [
        QLORA,
        "training={use_dora: true, lora_rank_stabilized: true, lora_layers: [q_proj, layers.1.mlp.up_proj]}",
        slow("training={quant_layers: up_proj, quant_type: awq_gemm, w_bit: 8, group_size: 16}"),
        slow("training={lora_embedding: true, modules_to_save: [norm, down_proj]}"),
    ],
)
def test_unset_keys_are_those_of_the_adapter(tuning, keys, caplog):
    tuning.train(keys, "training.train_steps=1", run="first")
    with_only_the_fragment(tuning)
    caplog.clear()
    for steps in (1, 2):
        tuning.train(STILL, f"training={{train_from: first, train_steps: {steps}}}")
        assert_same_logits(our_logits("run"), our_logits("first"))
    assert [each.getMessage() for each in caplog.records if "no effect" in each.getMessage()] == []


def test_a_peft_adapter_is_continued_and_what_the_user_sets_counts(tuning):
    tuning.peft_adapter(target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"])
    with_only_the_fragment(tuning)
    tuning.train(STILL, "training.train_from=theirs")
    assert_same_logits(our_logits("run"), our_logits("theirs"))
    with pytest.raises(trainkit.UserError, match="which has rank 4"):
        tuning.train("training={train_from: theirs, lora_rank: 16}", run="other")


def test_the_quantization_can_be_dropped(tuning):
    tuning.train(QLORA, "training.train_steps=1")
    kept, dropped = (
        trainkit.check(tuning.recipe_file, [f"training={{train_from: run, model_path: next, {key}}}"])
        for key in ("", "quant_layers: []")
    )
    assert kept["recipe"]["training"]["quant_layers"] and not dropped["recipe"]["training"]["quant_layers"]


@pytest.mark.parametrize("backends", [("transformers", "native"), slow(("native", "transformers"))])
def test_an_exported_adapter_knows_its_base_on_the_other_back_end(tuning, backends):
    tuning.train(f"training={{backend: {backends[0]}, train_steps: 1}}")
    adapter = tuning.export("adapter", format="peft")
    losses = [trainkit.evaluate(adapter, "valid.jsonl", backend=each)["nll"] for each in backends]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
