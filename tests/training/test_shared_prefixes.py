"""Supervised training computes a system prompt once, and gets the same model."""

import pytest

from tests.support import sentence_pairs
from tests.tuning import IN_FULL, assert_same_logits, our_logits, write_rows
from trainkit.models import transformer


@pytest.mark.parametrize(
    ("override", "shares"),
    [
        ("training.lora_dropout=0", True),
        (IN_FULL, True),
        ("training.lora_dropout=0.1", False),
        ("training.dropout=0.1", False),
    ],
)
def test_a_common_opening_is_computed_once_unless_dropout_tells_its_copies_apart(
    tuning, monkeypatch, override, shares
):
    rows = (
        {"prompt": f"the red dog and the cat: {ask}", "response": say}
        for ask, say in sentence_pairs(48, seed=1)
    )
    write_rows(tuning.folder / "train.jsonl", rows)
    calls, share = [], transformer.with_shared_prefixes
    monkeypatch.setattr(transformer, "with_shared_prefixes", lambda inputs: calls.append(1) or share(inputs))
    tuning.train(override)
    assert bool(calls) == shares
    monkeypatch.setattr("trainkit.parallel.step_runner.begin_alike", lambda _: False)
    tuning.train(override, run="plain")
    assert_same_logits(our_logits(tuning.run), our_logits(tuning.folder / "plain"))
