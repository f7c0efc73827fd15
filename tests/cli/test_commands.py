import io
import json
import signal
import subprocess
import sys

import pytest
from typer.main import get_command

import trainkit
from tests.support import LANGUAGE_MODEL, SUBWORDS, write_lines
from trainkit.cli.commands import app
from trainkit.cli.main import run
from trainkit.config.sections.inference import InferenceConfig


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process, and returns its status, output and errors."""

    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = run([str(each) for each in arguments])
        return status, *capsys.readouterr()

    return call


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["--help"], 0),
        (["schema"], 0),
        (["train", "-c", "recipe.yaml", "sed=1"], 2),
        (["preview", "-c", "recipe.yaml"], 0),
    ],
)
def test_help_and_errors_do_not_wait_for_torch(project, arguments, status):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "trainkit", *arguments], capture_output=True, text=True
    )
    assert done.returncode == status
    assert "| trainkit.cli.main" in done.stderr
    assert "torch" not in done.stderr and "Traceback" not in done.stderr


def test_train_writes_progress_to_standard_error_alone(project, cli):
    status, output, errors = cli("train", "-config", "recipe.yaml", "training.train_steps=2")
    assert (status, output) == (0, "")
    assert "Step 2/2" in errors and "\x1b" not in errors


def test_check_shows_the_run_and_its_arithmetic_holds(project, cli):
    status, output, _ = cli("check", "-c", "recipe.yaml", *SUBWORDS)
    assert status == 0 and "To be built" in output and not project.run.exists()
    project.train("training.average_decay=0.1")
    plan = json.loads(cli("check", "-c", "recipe.yaml", "training.average_decay=0.1", "--json")[1])
    stored = project.tensors()
    for part in ("weights", "optimizer", "average"):
        assert plan["memory_bytes"][part] == sum(
            each.nbytes for name, each in stored.items() if name.startswith(part) and each.ndim
        )
    assert plan["resumes_from"] == 6
    epoch = project.train("training={epochs: 1, train_steps: null}", run="epoch").step
    assert plan["batches"]["steps_per_epoch"] == pytest.approx(epoch)


def test_what_check_prints_is_itself_the_recipe(project, cli):
    output = cli("check", "-c", "recipe.yaml")[1]
    (project.folder / "resolved.yaml").write_text(output)
    assert trainkit.check("resolved.yaml")["recipe"] == trainkit.check("recipe.yaml")["recipe"]


def test_preview_shows_what_training_will_see_and_writes_nothing(project, cli):
    overrides = (*SUBWORDS, "src_vocab=counts", "training.context_length=7")
    before = set(project.folder.iterdir())
    shown = json.loads(cli("preview", "-c", "recipe.yaml", "-n", 3, "--json", *overrides)[1])
    assert set(project.folder.iterdir()) == before
    assert len(shown["examples"]) == 3 and shown["dropped"]["main"]["overlong"] > 0
    for example in shown["examples"]:
        assert example["input"] == ["<s>", *example["target"][:-1]]
        assert example["loss_mask"] == [1] * len(example["target"])
    assert cli("build_vocab", "-c", "recipe.yaml", *overrides)[0] == 0
    assert json.loads(cli("preview", "-c", "recipe.yaml", "-n", 3, "--json", *overrides)[1]) == shown
    assert "loss mask" in cli("preview", "-c", "recipe.yaml", *overrides)[1]


def test_predict_answers_each_line_from_a_file_or_a_pipe(trained, cli, tmp_path):
    expected = "".join(f"{line}\n" for line in trainkit.predict(trained.run, ["dog", "", "red cat", ""]))
    source = write_lines(tmp_path / "in", ["dog", "", "red cat", ""])
    assert cli("predict", trained.run, "--src", source)[:2] == (0, expected)
    assert cli("predict", trained.run, stdin=b"\xef\xbb\xbfdog\r\n\r\nred cat\r\n\r\n")[:2] == (0, expected)
    assert cli("predict", "-model_path", trained.run, "-src", source, "--beam_size", 5, "-gpu", -1)[:2] == (
        0,
        expected,
    )
    assert cli("predict", trained.run)[:2] == (0, "")


def test_predict_overwrites_only_with_force_and_only_on_success(trained, cli, tmp_path):
    source, output = write_lines(tmp_path / "in", ["dog"]), write_lines(tmp_path / "out", ["precious"])
    arguments = "predict", trained.run, "--output", output
    assert cli(*arguments, "--src", source)[0] == 2
    assert cli(*arguments, "--src", output, "--force")[0] == 2
    assert cli(*arguments, "--force", stdin=b"dog\n\xff\n")[0] == 2
    assert output.read_text() == "precious\n"
    assert cli(*arguments, "--src", source, "--force")[:2] == (0, "")
    assert output.read_text() == "Hund\n"
    assert sorted(tmp_path.iterdir()) == [source, output]


def test_predict_reads_its_options_from_a_file_and_flags_come_first(trained, cli, tmp_path):
    write_lines(tmp_path / "in", ["dog"])
    options = write_lines(tmp_path / "options.yaml", [f"model_path: {trained.run}", "src: in", "n_best: 3"])
    assert len(cli("predict", "-c", options)[1].splitlines()) == 3
    assert len(cli("predict", "-c", options, "--n-best", 2)[1].splitlines()) == 2


def test_each_decoding_key_is_a_flag(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    shown = cli("predict", "--help")[1]
    assert [key for key in InferenceConfig.model_fields if f"--{key.replace('_', '-')}" not in shown] == []


def test_evaluate_prints_one_object(trained, cli):
    files = "--src", trained.folder / "valid.src", "--tgt", trained.folder / "valid.tgt"
    status, output, _ = cli("evaluate", trained.run, *files, "--json")
    assert status == 0 and json.loads(output).keys() == trained.rows("valid")[0].keys()
    assert "bleu" in cli("evaluate", trained.run, *files, "--metrics", "bleu")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train -c nowhere.yaml", "nowhere.yaml: cannot read this recipe"),
        ("train -c recipe.yaml steps", "`steps` is not an override"),
        ("train -c recipe.yaml data.main.path_tgt=valid.tgt", "train.src has 300 lines, but"),
        ("train -c recipe.yaml training.model_path=train.src", "is a file, not a run folder"),
        ("predict nowhere", "nowhere: there is no such folder"),
        ("predict .", "holds no model"),
        ("predict", "no model is named"),
        ("predict {run} valid.src", "The input comes from --src FILE"),
        ("evaluate {run} --src valid.csv", "--fields src=COLUMN,tgt=COLUMN"),
        ("predict {run} --src nowhere", "no such file: nowhere"),
        ("predict {run} --beam-size 0", "beam_size: must be greater than 0"),
        ("predict {run} --device tpu", "`tpu` is not a device"),
        ("evaluate {run} --src valid.src --tgt valid.tgt --metrics rouge", "`rouge` is not a metric"),
        ("init quickstar", "did you mean `quickstart`"),
        ("init quickstart .", "recipe.yaml already exists"),
    ],
)
def test_wrong_input_gets_status_2_and_a_message(project, trained, cli, arguments, message):
    status, output, errors = cli(*arguments.format(run=trained.run).split())
    assert (status, output) == (2, "")
    assert message in errors


def test_recipe_keys_may_be_flags_as_in_eole(project, cli):
    flags = "-seed", 3, "-valid_metrics", "BLEU", "TER", "--overwrite", "report_every=9", "--json"
    recipe = json.loads(cli("check", "--config", "recipe.yaml", *flags)[1])["recipe"]
    assert (recipe["seed"], recipe["valid_metrics"]) == (3, ["BLEU", "TER"])
    assert (recipe["overwrite"], recipe["report_every"]) == (True, 9)
    flags = "-n_sample", -1, "-src_vocab", "counts", "-num_threads", 2
    status, output, errors = cli("build_vocab", "-config", "recipe.yaml", *flags)
    assert status == 0 and "counts" in output and "num_threads has no effect" in errors
    assert "did you mean `seed`" in cli("train", "-c", "recipe.yaml", "-sead", 3)[2]


def test_predict_takes_eoles_inference_file_and_flags(trained, cli, tmp_path):
    source = write_lines(tmp_path / "in", ["dog"])
    keys = [f"model_path: [{trained.run}]", "gpu_ranks: [0]", "world_size: 1", "compute_dtype: fp16"]
    arguments = (
        "predict",
        "-c",
        write_lines(tmp_path / "options.yaml", [*keys, "transforms: [filtertoolong]"]),
    )
    status, output, errors = cli(*arguments, "-src", source, "-gpu", -1, "-report_time")
    assert (status, output) == (0, "Hund\n")
    assert [line.split()[1] for line in errors.splitlines()] == ["report_time", "step"]
    for flags, message in [
        (["-transforms", "bpe"], "reads its input with []"),
        (["-world_size", 2], "prediction uses one device"),
        (["-gpu_ranks", 0, 1], "prediction uses one device"),
        (["-estim_only"], "estim_only: is an eole option that trainkit does not offer"),
        (["-avg_raw_probs"], "name others with --ensemble"),
    ]:
        status, _, errors = cli(*arguments, *flags)
        assert status == 2 and message in errors


@pytest.mark.parametrize("command", ["", *get_command(app).commands])
def test_help_shows_no_value_for_a_switch_and_no_dots_twice(cli, command):
    status, output, _ = cli(*command.split(), "--help")
    assert status == 0 and "<bool>" not in output
    assert "...]..." not in output and "...}..." not in output


def test_a_stopped_run_says_how_to_go_on(cli, monkeypatch):
    monkeypatch.setattr(trainkit, "train", lambda *_: signal.raise_signal(signal.SIGINT))
    status, _, errors = cli("train", "-c", "recipe.yaml")
    assert status == 130 and "the same command resumes the run" in errors


def test_init_in_place_leaves_out_the_cd(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "cd demo" in cli("init", "genome", "demo")[1]
    assert "cd " not in cli("init", "genome", ".")[1]


def test_a_table_that_is_read_as_text_gets_a_warning(project, cli):
    project.train(*LANGUAGE_MODEL, "training.train_steps=1")
    write_lines(project.folder / "rows.csv", ["body,id", "red dog,1"])
    for command in (["predict", "--max-length=2"], ["evaluate"]):
        arguments = (command[0], project.run, *command[1:], "--src")
        assert "rows.csv is read as plain text" in cli(*arguments, "rows.csv")[2]
        assert "plain text" not in cli(*arguments, "valid.src")[2]
    status, _, errors = cli("evaluate", project.run, "--src", "rows.csv", "--fields", "src=body,tgt=id")
    assert status == 0 and "plain text" not in errors


def test_examples_that_the_perplexity_leaves_out_are_counted(project, cli):
    project.write_pairs("valid", [("red", "rot"), ("", ""), ("", "rot"), ("dog", "Hund")])
    errors = cli("train", "-c", "recipe.yaml", "training.train_steps=1")[2]
    assert "valid.src:2: the perplexity leaves out 2 example(s) with an empty line" in errors


def test_a_model_with_its_own_tokenizer_gets_advice_that_it_can_follow(project, cli):
    project.train(*LANGUAGE_MODEL, "training.train_steps=1", run="base")
    tuning = (*LANGUAGE_MODEL, "training={train_from: base, reset_optim: all, lora_layers: all-linear}")
    turns = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "dog"}]
    write_lines(project.folder / "chats.jsonl", [json.dumps({"messages": turns})])
    errors = cli("preview", "-c", "recipe.yaml", *tuning, "data.chats={path: chats.jsonl}")[2]
    assert "use a table of prompts" in errors and "chat_template" not in errors
    project.train(*tuning, "training.train_steps=1")
    assert "--format ctranslate2" in cli("export", project.run, "--format", "peft", "-o", "out")[2]
