"""Each request gets the answer of the harness's `hf` back end, and each task its scores."""

import json

import pytest
from lm_eval.models.huggingface import HFLM

import trainkit
from tests.harness.tasks import KINDS, in_harness, record, write_task
from tests.support import write_lines
from tests.tokenizers import SENTENCES
from tests.tuning import write_published
from trainkit.harness.model import HarnessModel

pytestmark = pytest.mark.filterwarnings("ignore")
PROMPTED = ["choice", "letter", "cloze", "writing"]
THEIR_NAMES = {"chat": "apply_chat_template", "system_prompt": "system_instruction"}
SHARED = "num_fewshot", "limit", *THEIR_NAMES


@pytest.fixture
def compare(folder, monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # It runs `pip list`.
    ours, theirs = record(monkeypatch, HarnessModel), record(monkeypatch, HFLM)

    def run(model, tasks, exported=None, peft=None, **options):
        scores = trainkit.evaluate_tasks(model, tasks, include_path=folder, device="cpu", **options)
        shared = {THEIR_NAMES.get(key, key): each for key, each in options.items() if key in SHARED}
        expected = in_harness(exported or model, tasks, folder, peft, **shared)
        assert ours and [asked for asked, _ in ours] == [asked for asked, _ in theirs]
        for (_, found), (_, wanted) in zip(ours, theirs, strict=True):
            assert found == (wanted if isinstance(wanted, str) else pytest.approx(wanted, rel=1e-5, abs=1e-4))
        assert scores.keys() == expected.keys()
        for name, row in expected.items():
            wanted = {key: each for key, each in row.items() if "," in key and "_stderr" not in key}
            assert {key: scores[name]["scores"][key] for key in wanted} == pytest.approx(wanted, rel=1e-3)
        return [answer for _, answer in ours]

    return run


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"batch_size": 2}),
        ("llama", {"backend": "transformers"}),
        ("qwen2", {"batch_size": 150, "batch_type": "tokens"}),
        ("gpt2", {}),
        ("gemma2", {}),
        ("mixtral", {}),
    ],
)
def test_each_kind_of_task_with_truncation(compare, tmp_path, family, options):
    write_published(
        tmp_path / "model", family, **{"n_positions" if family == "gpt2" else "max_position_embeddings": 96}
    )
    compare(tmp_path / "model", list(KINDS), **options)


def test_choices_and_answers_after_few_shots(compare, tiny, caplog):
    answers = compare(tiny, ["choice", "writing"], num_fewshot=2, system_prompt="Be brief.", limit=4)
    assert len({each for each in answers if isinstance(each, str)}) > 1
    assert "prompts lose their start" in caplog.text


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_chat_templates_with_an_answer_begun(compare, folder, tmp_path, family):
    write_published(tmp_path / "model", family, max_position_embeddings=512)
    write_task(folder, "begun", "writing", gen_prefix="the answer is ")
    compare(tmp_path / "model", [*PROMPTED, "begun"], chat=True, system_prompt="Be brief.", num_fewshot=1)


@pytest.mark.parametrize("options", [{}, {"batch_size": 5}])
def test_requests_that_join_over_several_steps(compare, tiny, monkeypatch, options):
    monkeypatch.setattr("trainkit.harness.generating._CPU_PROMPT_TOKENS", 30)
    compare(tiny, ["writing"], **options)


def test_an_empty_context(compare, folder, tiny):
    write_task(folder, "empty", "choice", doc_to_text="", description="")
    compare(tiny, ["empty"])


@pytest.mark.parametrize(
    ("of_model", "of_task"),
    [
        ({"repetition_penalty": 1.5, "do_sample": True, "temperature": 0.7, "top_p": 0.5}, {}),
        ({"eos_token_id": list(range(2, 200, 3))}, {"min_new_tokens": 2}),
        ({"repetition_penalty": 1.5}, {"repetition_penalty": 1.0}),
        ({}, {"num_beams": 3, "until": ["never said"]}),
        ({}, {"do_sample": True, "temperature": 0.8, "top_k": 1}),
    ],
)
def test_generation_settings_of_model_and_task(compare, folder, tmp_path, of_model, of_task):
    write_published(tmp_path / "model", max_position_embeddings=96)
    path = tmp_path / "model" / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | of_model | {"_from_model_config": False}))
    write_task(folder, "set", "writing", generation_kwargs=KINDS["writing"]["generation_kwargs"] | of_task)
    compare(tmp_path / "model", ["set"])


def test_a_peft_adapter(compare, tuning):
    tuning.peft_adapter()
    compare("theirs", ["choice", "writing"], exported=tuning.base, peft=tuning.folder / "theirs")


def test_a_run_scores_as_its_export_does(compare, tuning):
    tuning.train("inference={system_prompt: Be kind., repetition_penalty: 1.3}")
    tuning.export("merged")
    path = tuning.folder / "merged" / "generation_config.json"
    # In the `hf` back end, this would replace the task's limit.
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_new_tokens": None}))
    compare(tuning.run, PROMPTED, exported=tuning.folder / "merged", chat=True)


@pytest.mark.slow
def test_a_sentencepiece_model_trained_from_scratch(compare, project):
    write_lines(project.folder / "text.txt", SENTENCES * 20)
    recipe = {
        "extends": "lm-tiny",
        "data": {"text": {"path_txt": "text.txt"}},
        "transforms": ["sentencepiece"],
        "transforms_configs": {"sentencepiece": {"byte_fallback": True}},
        "src_vocab_size": 360,
        "training": {"model_path": "lm", "train_steps": 2, "context_length": 96, "device": "cpu"},
    }
    (project.folder / "lm.yaml").write_text(json.dumps(recipe))
    trainkit.train("lm.yaml")
    trainkit.export("lm", "exported")
    compare("lm", list(KINDS), exported=project.folder / "exported")
