"""Rewards and sacreBLEU on replies to prompts: in `evaluate`, in validation, and in a merge's search."""

import json
import re
from pathlib import Path

import pytest
import sacrebleu
import transformers

import trainkit
from tests.hf_models import load_oracle
from tests.objectives.support import METHODS, with_data
from tests.ranks import train_on
from tests.support import LANGUAGE_MODEL, RUNNING_TEXT, sentence_pairs, write_lines
from tests.tuning import IN_FULL, write_published, write_rows
from trainkit.cli.main import run
from trainkit.errors import RewardError, UserError
from trainkit.reporting.plots import plots
from trainkit.reporting.run import open_runs

REWARDS = """
import json
from pathlib import Path


def ids(completion_ids):
    return [sum(each) % 11 for each in completion_ids]


def logged(prompts, completions, completion_ids, reference, level, log_metric, trainer_state):
    log_metric("anything", trainer_state.global_step / trainer_state.max_steps)
    with open("calls.jsonl", "a") as file:
        for each in zip(prompts, completions, completion_ids, reference, level):
            file.write(json.dumps(each) + "\\n")
    return [None if each == 0 else each for each in level]


def accuracy(completions):
    return [0.25] * len(completions)


def scripted(completions):
    score, *rest = Path("scores").read_text().split()
    Path("scores").write_text(" ".join(rest))
    return [float(score)] * len(completions)


def nothing(completions):
    return [None] * len(completions)


def fragile(prompts):
    return [1 / (each != Path("poison").read_text()) for each in prompts]
"""
CHATS = "chat_template=chatml", "training.lora_layers=all-linear"


@pytest.fixture
def tuning(make_tuning):
    tuning = make_tuning()
    Path("mine.py").write_text(REWARDS)
    return tuning


def questions(count):
    pairs = enumerate(sentence_pairs(count, seed=5))
    return [{"prompt": f"{ask} {at}", "response": say, "level": at % 4} for at, (ask, say) in pairs]


def calls():
    return [json.loads(each) for each in Path("calls.jsonl").read_text().splitlines()]


def test_a_function_gets_the_replies_of_transformers_and_the_rows_columns(tuning):
    rows = questions(5)
    write_rows(Path("test.jsonl"), rows)
    tuning.train(*CHATS, "inference.system_prompt=Be brief")
    row = trainkit.evaluate("run", "test.jsonl", metrics=["mine.py:logged", "mine.py:accuracy"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := tuning.export("hf"))
    for asked, (prompt, _, ids, reference, level) in zip(rows, calls(), strict=True):
        assert (prompt, reference, level) == tuple(asked.values())
        turns = [{"role": "user", "content": prompt}]
        given = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        assert ids == load_oracle(folder).generate(**given)[0, given["input_ids"].shape[1] :].tolist()
    written = [each.replace("｟newline｠", "\n") for each in trainkit.predict("run", Path("test.jsonl"))]
    assert [each[1] for each in calls()] == written
    assert (row["logged"], row["prompts"], row["mine.py:accuracy"]) == (2, 5, 0.25)
    assert row["accuracy"] == trainkit.evaluate("run", "test.jsonl")["accuracy"]


def test_built_in_rewards_count_the_right_answers(project, capsys):
    sums = {"one": "so 1", "two": "it is 2", "three": "3"}
    write_rows(Path("train.jsonl"), [{"prompt": ask, "response": say} for ask, say in sums.items()] * 10)
    data = "data=", "data.main.path=train.jsonl", "inference.beam_size=1"
    project.train(LANGUAGE_MODEL[0], *data, "training={train_steps: 30, learning_rate: 0.02, dropout: 0}")
    assert list(trainkit.predict("run", list(sums))) == list(sums.values())
    answers = [("one", "Easy.\n#### 1"), ("two", "it is 2"), ("three", "#### 4"), ("three", "3.0")]
    write_rows(Path("test.jsonl"), ({"question": ask, "answer": say} for ask, say in answers))
    metrics = ["final_number", "EXACT_MATCH", "chrf", {"regex": "is"}, {"regex": r"\d"}]
    row = trainkit.evaluate("run", "test.jsonl", metrics=metrics)
    assert [row[key] for key in ("final_number", "exact_match", "regex", "regex_2")] == [0.75, 0.25, 0.25, 1]
    sides = [sums[ask] for ask, _ in answers], [[say for _, say in answers]]
    assert row["chrf"] == sacrebleu.corpus_chrf(*sides).score and "perplexity" not in row
    cut = trainkit.evaluate("run", "test.jsonl", metrics=["final_number"], max_length=2)
    assert (cut["final_number"], cut["truncated"]) == (0.25, 2)
    command = "evaluate run --src test.jsonl --fields prompt=question,response=answer --metrics final_number"
    assert run(command.split()) == 0
    shown = capsys.readouterr().out
    assert re.search(r"^final_number +0.7500$", shown, re.M) and re.search("^token accuracy ", shown, re.M)


def test_a_translation_is_rewarded_beside_its_bleu(trained):
    sources, references = trained.lines("valid.src"), trained.lines("valid.tgt")
    files = trained.folder / "valid.src", trained.folder / "valid.tgt"
    row = trainkit.evaluate(trained.run, *files, metrics=["bleu", "exact_match"])
    found = list(trainkit.predict(trained.run, sources))
    assert row["exact_match"] == sum(map(str.__eq__, found, references)) / len(found) > 0
    assert row["bleu"] == sacrebleu.corpus_bleu(found, [references]).score


@pytest.mark.slow
def test_a_reward_model_scores_the_replies_as_its_export_does(tuning):
    with_data(tuning, rows=8).train(*METHODS["reward"], *CHATS, run="judge")
    tuning.train(*CHATS, "training.train_steps=1")
    folder, asked = tuning.export("hf", run="judge"), {"role": "user", "content": "red dog"}
    write_rows(Path("test.jsonl"), [{"messages": [asked]}])
    turns = [asked, {"role": "assistant", "content": next(trainkit.predict("run", [[asked]]))}]
    given = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(turns, return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**given).logits.item()
    row = trainkit.evaluate("run", "test.jsonl", metrics=[{"model": "judge"}])
    assert row["model"] == pytest.approx(expected, abs=1e-4)


def test_a_prompt_that_is_too_long_is_left_out_with_a_warning(tuning, caplog):
    write_rows(Path("test.jsonl"), [{"prompt": "red dog"}, {"prompt": "red dog " * 999}])
    assert trainkit.evaluate("base", "test.jsonl", metrics=["mine.py:ids"], max_length=2)["prompts"] == 1
    assert "test.jsonl:2: the metrics leave out 1 prompt(s)" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["final_numbr"]}, "did you mean `final_number`"),
        ({"metrics": ["final_number"]}, "valid.jsonl:1: .*no plain number"),
        ({"metrics": ["mine.py:absent"]}, "defines no `absent`"),
        ({"metrics": ["mine.py:logged"]}, "--metrics: .* takes `level`"),
        ({"metrics": [{"regex": "("}]}, "no regular expression"),
        ({"metrics": ["bleu"], "window": 8}, "no prompts"),
        ({"metrics": ["bleu"], "src": "lines"}, "needs an answer"),
    ],
)
def test_evaluate_refuses_what_it_cannot_score(tuning, options, message):
    write_lines(Path("lines"), ["red dog"])
    with pytest.raises(UserError, match=message):
        trainkit.evaluate("base", **{"src": "valid.jsonl"} | options)


@pytest.mark.parametrize(
    "keys", [CHATS, pytest.param(["training.backend=transformers"], marks=pytest.mark.slow)]
)
def test_validation_gives_the_scores_of_evaluate(tuning, keys):
    tuning.train(*keys, "valid_metrics=[mine.py:ids, chrF]", "scoring_debug=true")
    row = trainkit.evaluate("run", "valid.jsonl", metrics=["mine.py:ids", "chrf"])
    (valid,) = tuning.rows("valid")
    assert valid == pytest.approx({key: row[key] for key in valid} | {"corpus": "valid"}, abs=0.01)
    assert {"ids", "chrf"} <= valid.keys() and len(tuning.lines("run/validation/step_4/valid.pred")) == 6


def test_held_out_rows_are_scored_with_their_columns(tuning):
    rows = questions(40)
    write_rows(Path("train.jsonl"), rows)
    write_lines(Path("prose"), ["red dog sleeps"])
    data = "data.valid=", "data.main.valid_fraction=0.1", "data.valid_prose.path_src=prose"
    tuning.train(*data, "valid_metrics=mine.py:logged")
    assert [each[0] for each in calls()] == [each["prompt"] for each in rows[9::10]]
    assert [each.get("logged") for each in tuning.rows("valid")] == [2, None]


@pytest.mark.parametrize("method", ["dpo", "kto", "grpo"])
def test_post_training_validates_with_metrics(tuning, method):
    with_data(tuning, rows=8).train(*METHODS[method], "training.train_steps=1", "valid_metrics=[chrf]")
    rows = list(map(json.loads, tuning.lines("valid.jsonl" if method == "grpo" else "valid_pairs.jsonl")))
    found = list(trainkit.predict("run", [each["prompt"] for each in rows]))
    references = [each.get("chosen") or each["response"] for each in rows]
    assert tuning.rows("valid")[0]["chrf"] == pytest.approx(sacrebleu.corpus_chrf(found, [references]).score)


@pytest.mark.parametrize("keys", [["mine.py:scripted"], ["scripted", "valid_metrics=mine.py:scripted"]])
def test_a_reward_picks_the_best_step_and_stops_the_run(tuning, keys):
    Path("scores").write_text("1 3 2 3 9")
    stops = "training={train_steps: 9, valid_steps: 1, early_stopping: 2}"
    result = tuning.train(stops, f"training.early_stopping_criteria={keys[0]}", *keys[1:])
    assert (result.step, result.best_step) == (4, 2)
    (shown,) = open_runs([tuning.run])
    assert (shown.best().criterion, shown.best().score) == ("scripted", 3)
    curves = {each["title"]: each["data"][0]["y"] for each in plots([shown])}
    assert curves["Validation scripted"] == [1, 3, 2, 3] and "Validation token accuracy (%)" in curves


def test_a_failing_reward_costs_no_step(tuning):
    Path("poison").write_text(json.loads(tuning.lines("valid.jsonl")[2])["prompt"])
    keys = "valid_metrics=mine.py:fragile", "training.valid_steps=2"
    with pytest.raises(RewardError, match=r"(?s)valid.jsonl:3.*saved at step 2"):
        tuning.train(*keys)
    Path("poison").write_text("")
    tuning.train(*keys)
    tuning.train(*keys, run="unbroken")
    tuning.assert_same_run("run", "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["zero_stage: 3", "tensor_parallel_size: 2"])
def test_ranks_get_the_scores_of_one_process(tuning, layout):
    write_rows(Path("valid.jsonl"), questions(37))
    keys = "valid_metrics=[mine.py:ids, chrf]", "training={train_steps: 1, micro_batches_per_step: 2}"
    tuning.train(*keys, "inference.top_k=5", run="one")
    train_on(2, tuning, *keys, "inference.top_k=5", f"training={{{layout}}}")
    assert tuning.rows("valid") == [pytest.approx(each, abs=0.01) for each in tuning.rows("valid", "one")]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["valid_metrics=final_numbr"], "did you mean `final_number`"),
        (["valid_metrics=absent.py:score"], "no such file"),
        (["valid_metrics=final_number"], "no plain number"),
        (["training.early_stopping_criteria=acuracy"], "did you mean `accuracy`"),
        ([*RUNNING_TEXT, "valid_metrics=exact_match"], "prompts to validate on"),
        ([*LANGUAGE_MODEL, "training.early_stopping_criteria=bleu"], "prompts to validate on"),
        (
            [*LANGUAGE_MODEL, "data.valid={path_src: null, path: texts.jsonl}", "valid_metrics=bleu"],
            "holds documents, and no prompts",
        ),
    ],
)
def test_a_recipe_is_refused_before_it_trains(project, keys, message):
    write_rows(Path("texts.jsonl"), [{"text": "red dog"}])
    with pytest.raises(UserError, match=message):
        trainkit.check(project.recipe_file, keys)


def test_a_function_is_found_beside_its_recipe(tuning, monkeypatch, tmp_path_factory):
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    recipe = tuning.recipe("valid_metrics=mine.py:ids", "training.early_stopping_criteria=mine.py:ids")
    assert (recipe.criterion, recipe.metrics) == ("ids", {"ids": f"{tuning.folder}/mine.py:ids"})


def test_a_stored_recipes_python_never_runs(tuning):
    tuning.train(IN_FULL, "valid_metrics=mine.py:ids", "training.early_stopping_criteria=mine.py:accuracy")
    Path("mine.py").write_text("open('ran', 'w')")
    trainkit.evaluate("run", "valid.jsonl")
    tuning.train("training={train_from: run, train_steps: 1, reset_optim: all}", run="next")
    trainkit.merge(["run", "next"], "merged", search=True, src="valid.jsonl", budget=2)
    trainkit.quantize("run", "small", method="gptq", group_size=0, windows=1, window=128)
    open_runs([tuning.run])
    assert not Path("ran").exists()


def test_a_metric_steers_the_search(tuning):
    write_published(Path("other"), seed=3)
    for each in ("base", "other"):
        Path(each, "generation_config.json").write_text('{"max_new_tokens": 3}')
    options = {"search": True, "src": "valid.jsonl", "budget": 4}
    trials = trainkit.merge(["base", "other"], "out", metrics="mine.py:ids", **options)["trials"]
    best = max(trials, key=lambda each: (each["ids"], -each["loss"]))
    row = trainkit.evaluate("out", "valid.jsonl", metrics=["mine.py:ids"])
    assert (row["ids"], row["nll"]) == pytest.approx((best["ids"], best["loss"]))
    assert best != min(trials, key=lambda each: each["loss"])
    Path("poison").unlink(missing_ok=True)
    for metrics, kind, message in [
        ("mine.py:fragile", RewardError, "FileNotFoundError"),
        ("mine.py:nothing", UserError, "no trial has a finite nothing"),
        ("bleu,chrf", UserError, "one metric"),
    ]:
        with pytest.raises(kind, match=message):
            trainkit.merge(["base", "other"], "failed", metrics=metrics, **options | {"budget": 2})
    with pytest.raises(UserError, match="without --search"):
        trainkit.merge(["base", "other"], "failed", metrics="bleu")
    assert not list(Path().glob("*failed*"))


def test_the_search_lowers_ter(trained, tmp_path):
    trained.train("training.train_steps=1", run=tmp_path / "untrained")
    data = {"src": trained.folder / "valid.src", "tgt": trained.folder / "valid.tgt"}
    models, out = [trained.run, tmp_path / "untrained"], tmp_path / "out"
    scores = [
        each["ter"]
        for each in trainkit.merge(models, out, search=True, budget=3, metrics="TER", **data)["trials"]
    ]
    assert trainkit.evaluate(out, **data)["ter"] == pytest.approx(min(scores)) and min(scores) < max(scores)


def test_progress_lines_say_token_accuracy(project, caplog):
    caplog.set_level("INFO")
    project.train("training={train_steps: 2, early_stopping_criteria: accuracy}")
    for start in ("Step 2", "Validation on valid", "Best"):
        assert any(each.startswith(start) and " token accuracy" in each for each in caplog.messages)
    assert all("accuracy" in project.rows(event)[0] for event in ("train", "valid"))
