"""`trainkit evaluate --tasks`: its output, and what it refuses."""

import json
import random

import pytest
import yaml

import trainkit
from tests.harness.tasks import record, write_task
from tests.tokenizers import write_tokenizer
from tests.tuning import write_published
from trainkit.cli.main import run
from trainkit.errors import UserError
from trainkit.harness.model import HarnessModel

pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_table_and_the_json_of_a_group(tiny, folder, capfd):
    group = {"group": "both", "task": ["choice", "letter"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "both.yaml").write_text(yaml.safe_dump(group))
    command = ["evaluate", str(tiny), "--tasks", "both,clo*", "--include-path", str(folder), "--limit", "3"]
    state = random.getstate()
    assert run([*command, "--json", "--batch-size", "2"]) == 0
    assert random.getstate() == state
    scores = json.loads(capfd.readouterr().out)
    assert {name: row["examples"] for name, row in scores.items()} == {
        "both": 6,
        "choice": 3,
        "letter": 3,
        "cloze": 3,
    }
    accuracies = {name: row["scores"]["acc,none"] for name, row in scores.items()}
    assert accuracies["both"] == pytest.approx((accuracies["choice"] + accuracies["letter"]) / 2)
    assert run(command) == 0
    header, *lines = capfd.readouterr().out.splitlines()
    assert header.split() == ["task", "examples", "shots", "metric", "score", "stderr"]
    at = next(number for number, line in enumerate(lines) if line.startswith("both"))
    assert lines[at + 1].startswith("  choice")
    assert lines[at + 1].split()[:5] == ["choice", "3", "0", "acc", f"{accuracies['choice']:.4f}"]


def test_samples_follow_the_seed_and_not_the_batch(tiny, folder, monkeypatch):
    settings = {"until": ["\n"], "max_gen_toks": 6, "temperature": 1.5}
    write_task(folder, "sampled", "writing", generation_kwargs=settings, repeats=3)
    seen, outputs = record(monkeypatch, HarnessModel), []
    for options in ({}, {"batch_size": 2}, {"seed": 5}):
        trainkit.evaluate_tasks(tiny, ["sampled"], include_path=folder, limit=2, **options)
        outputs.append([text for _, text in seen[-6:]])
    assert outputs[0] == outputs[1] != outputs[2] and len(set(outputs[0][:3])) == 3


def test_quantized_weights_score_near_the_original(tiny, folder):
    exact, rounded = (
        trainkit.evaluate_tasks(tiny, ["rolling", "writing"], include_path=folder, compute_dtype=dtype)
        for dtype in ("fp32", "int8")
    )
    before, after = (each["rolling"]["scores"]["bits_per_byte,none"] for each in (exact, rounded))
    assert before != after == pytest.approx(before, rel=0.02)


@pytest.mark.parametrize(
    ("tasks", "options", "message"),
    [
        (["choise"], {}, "no task `choise`; did you mean choice"),
        ("choice", {}, "pass a list"),
        (["choice", ""], {}, "name is missing"),
        (["choice"], {"limit": 0}, "--limit is 0"),
        (["choice"], {"num_fewshot": -1}, "--num-fewshot is -1"),
        (["choice"], {"num_fewshot": 50}, "--num-fewshot"),
        (["choice"], {"include_path": "nowhere"}, "nowhere is not a folder"),
        (["writing"], {"max_length": 5}, "--max-length does not go with --tasks"),
        (["writing"], {"seed": 1}, "none of these tasks samples"),
        (["writing"], {"batch_type": "tokens"}, "give both"),
        (["writing"], {"batch_size": 0}, "batch_size"),
        (["rolling"], {"chat": True}, "--chat has no effect"),
        (["rolling"], {"num_fewshot": 1}, "takes no examples"),
    ],
)
def test_bad_options(tiny, folder, tasks, options, message):
    with pytest.raises(UserError, match=message):
        trainkit.evaluate_tasks(tiny, tasks, **{"include_path": folder} | options)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"generation_kwargs": {"typical_p": 0.5, "max_gen_toks": 4}}, "typical_p is not supported"),
        ({"generation_kwargs": {"top_p": 0.5, "max_gen_toks": 4}}, "top_p has no effect without sampling"),
        ({"generation_kwargs": {"do_sample": True, "max_gen_toks": 4}}, "no temperature above 0"),
        ({"generation_kwargs": {"num_beams": 0, "max_gen_toks": 4}}, "num_beams is 0"),
        ({"generation_kwargs": {"max_tokens": 5, "max_gen_toks": 4}}, "several limits"),
        ({"generation_kwargs": {"until": ["."]}}, "max_gen_toks is 256, and the model reads 96"),
        ({"unsafe_code": True}, "runs code that the model writes"),
        ({"dataset_kwargs": {"data_files": "absent.jsonl"}}, "cannot fetch the data set of bad"),
        ({"doc_to_text": "{{ absent }}"}, "absent.*correct the task's YAML"),
    ],
)
def test_bad_tasks(tiny, folder, keys, message):
    write_task(folder, "bad", "writing", **keys)
    with pytest.raises(UserError, match=message):
        trainkit.evaluate_tasks(tiny, ["bad"], include_path=folder)


def test_a_file_that_is_not_yaml_is_named(tiny, folder, caplog):
    (folder / "broken.yaml").write_text("task: [broken\n")
    with pytest.raises(UserError, match="no task `broken`"):
        trainkit.evaluate_tasks(tiny, ["broken"], include_path=folder)
    assert "broken.yaml is skipped" in caplog.text


def test_a_template_without_a_system_turn(folder, tmp_path, caplog):
    write_published(tmp_path / "model")
    template = (
        "{% for m in messages %}{{ raise_exception('no system') if m.role == 'system' else m.content }}"
        "{{ eos_token }}{% endfor %}"
    )
    write_tokenizer(tmp_path / "model", "pieces", template)
    options = {"include_path": folder, "chat": True, "limit": 2}
    trainkit.evaluate_tasks(tmp_path / "model", ["choice"], **options)
    assert caplog.text.count("has no system turn") == 1
    with pytest.raises(UserError, match="leave out --system-prompt"):
        trainkit.evaluate_tasks(tmp_path / "model", ["choice"], system_prompt="Hello.", **options)


@pytest.mark.parametrize(
    ("family", "message"), [("bart", "is an encoder-decoder"), ("llama", "no chat template")]
)
def test_unsuitable_models(tmp_path, family, message):
    write_published(tmp_path, family)
    (tmp_path / "chat_template.jinja").unlink(missing_ok=True)
    with pytest.raises(UserError, match=message):
        trainkit.evaluate_tasks(tmp_path, ["choice"], chat=family == "llama")


def test_the_extra_is_named(tiny, monkeypatch):
    monkeypatch.setattr("trainkit.api.tasks.find_spec", lambda _: None)
    with pytest.raises(UserError, match="`tasks` extra"):
        trainkit.evaluate_tasks(tiny, ["choice"])
