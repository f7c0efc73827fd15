"""The back end's memory plan, beside the tensors that a step really holds."""

import pytest

import trainkit
from tests.allocations import planned_and_held
from tests.backend.support import Tuned, write_recipe
from tests.marks import slow
from trainkit.training.memory.planner import MemoryBudget

LORA = "training.lora_layers=all-linear"
LENGTHS = (700, 650, 300, 120, 90, 40)


def tuned_on_long_lines(folder, name, **config):
    tuned = Tuned(folder, name, **config)
    keys = {"batch_size": len(LENGTHS), "context_length": 1024, "train_steps": 2}
    write_recipe(folder, tuned.model.config.is_encoder_decoder, LENGTHS, **keys)
    return tuned


@pytest.mark.parametrize(
    ("name", "config", "keys"),
    [
        ("causal/cohere", {}, ()),
        slow("causal/cohere", {}, (LORA,)),
        slow("causal/cohere", {}, ("training.use_ckpting=block",)),
        slow("causal/cohere", {}, ("training.compute_dtype=bf16",)),
        slow("causal/gpt_oss", {}, ()),
        slow("causal/qwen3_next", {}, (LORA,)),
        slow("causal/falcon_h1", {}, ()),
        slow("seq2seq/t5", {"dropout_rate": 0.1}, ()),
    ],
)
def test_the_estimate_is_near_what_a_step_holds(tmp_path, monkeypatch, name, config, keys):
    tuned = tuned_on_long_lines(tmp_path, name, max_position_embeddings=1024, **config)
    planned, held = planned_and_held(tuned, monkeypatch, keys)
    assert 0.9 < planned / held < 1.3


def test_a_micro_batch_is_divided_to_fit_unless_that_would_change_its_dropout(tmp_path):
    tuned = tuned_on_long_lines(tmp_path, "causal/cohere", max_position_embeddings=1024, num_hidden_layers=1)
    memory = trainkit.check(tuned.recipe_file)["memory_bytes"]
    tuned.train()
    with pytest.MonkeyPatch.context() as patch:
        state = sum(memory[key] for key in ("weights", "gradients", "optimizer"))
        limit = state + int(0.6 * memory["activations"])
        patch.setattr(MemoryBudget, "of", lambda *_: MemoryBudget(limit, 0, limit))
        assert trainkit.check(tuned.recipe_file)["fit"]["passes"] > 1
        tuned.train(run="divided")
        with pytest.raises(trainkit.UserError, match="the run needs"):
            trainkit.check(tuned.recipe_file, ["training.attention_dropout=0.1"])
    tuned.assert_same_curve("run", "divided")
