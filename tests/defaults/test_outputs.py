"""An output is complete, and as the model asks, or its line is named."""

import json
from pathlib import Path

import pytest
import torch
from sacrebleu.metrics import BLEU
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import trainkit
from tests.hf_models import load_oracle
from tests.merging.support import edit_json
from tests.support import sentence_pairs
from trainkit.cli.main import run
from trainkit.errors import RunError, UserError
from trainkit.formats.opening import open_model
from trainkit.readers.words import NEWLINE
from trainkit.scores import corpus_scores

PROMPTS = ["the dog", "one two three", ""]


def test_a_long_output_is_whole_and_a_runaway_is_named(project, caplog):
    words = [f"w{each}" for each in range(12)]
    project.write_pairs("train", [("short", " ".join(words))] * 8)
    project.train("data.valid=", "inference=", "training={train_steps: 60, learning_rate: 0.02, dropout: 0}")
    assert list(trainkit.predict("run", ["short"])) == [" ".join(words)] and "truncated" not in caplog.text
    assert list(trainkit.predict("run", ["short", "", "short", "short"], max_length=2))[2] == "w0 w1"
    assert "input: line 1, 3-4: the output was truncated" in caplog.text


def test_a_runaway_translation_is_truncated_where_its_loop_begins(project, caplog):
    project.train("data.valid=", "inference=", "training.train_steps=1")
    weights = load_file(path := project.run / "latest" / "model" / "model.safetensors")
    weights["generator.bias"][10] = 100
    save_file(weights, path)
    (looping,), (trimmed,) = (
        trainkit.predict(path.parent, ["one"], **keys) for keys in ({"max_length": 9}, {})
    )
    assert looping.split() == [trimmed] * 9
    assert caplog.text.count("line 1: the output was truncated") == 2


def test_a_source_over_the_limit_is_translated_in_pieces(trained):
    sentences = [f"{source} z." for source, _ in sentence_pairs(8, seed=3)]
    sentences = [f"Z {each}" for each in sentences]
    apart = list(trainkit.predict(trained.run, sentences))
    line = f"{' '.join(sentences[:7])}{NEWLINE}{sentences[7]}"
    assert list(trainkit.predict(trained.run, [line])) == [f"{' '.join(apart[:7])}{NEWLINE}{apart[7]}"]


def test_a_prompt_over_the_limit_is_an_error(tuning):
    with pytest.raises(UserError, match=r"input:2: this line has \d+ tokens, and the model reads"):
        list(trainkit.predict("base", ["a", "q " * 5000], chat=False))


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 0.3},
        {"repetition_penalty": 0.3, "num_beams": 2, "length_penalty": 0.0},
        {"do_sample": True, "min_p": 1.0, "repetition_penalty": 0.5},
        {"suppress_tokens": "first", "forced_eos_token_id": "end"},
        {"begin_suppress_tokens": "first"},
        {"bad_words_ids": "pairs"},
        {"forced_bos_token_id": 70},
        {"stop_strings": "text"},
    ],
    ids=" ".join,
)
def test_generation_settings_act_as_in_transformers(tuning, settings):
    tokenizer, oracle = AutoTokenizer.from_pretrained("base"), load_oracle(tuning.base)

    def generated(**own):
        inputs = [tokenizer(each, return_tensors="pt")["input_ids"] for each in PROMPTS]
        outputs = (oracle.generate(each, max_new_tokens=8, tokenizer=tokenizer, **own) for each in inputs)
        ends = [tokenizer.eos_token_id]
        return [
            [i for i in each[0, ids.shape[1] :].tolist() if i not in ends]
            for each, ids in zip(outputs, inputs, strict=True)
        ]

    plain = generated()
    legible = next(
        each
        for ids in plain
        for i in ids[:-1]
        if (each := tokenizer.decode([i])).isalpha() and each.isascii()
    )
    stand_ins = {
        "first": [each[0] for each in plain],
        "pairs": [each[1:3] for each in plain],
        "end": tokenizer.eos_token_id,
        "text": [legible],
    }
    settings = {key: stand_ins.get(value, value) for key, value in settings.items()}
    edit_json("base/generation_config.json", **settings)
    expected = [
        tokenizer.decode(each).replace("\r", "\n").replace("\n", NEWLINE) for each in generated(**settings)
    ]
    assert generated(**settings) != plain
    ours = trainkit.predict("base", PROMPTS, chat=False, max_length=8)
    assert [each.lstrip(" ") for each in ours] == [each.lstrip(" ") for each in expected]


def test_a_stored_model_gains_the_settings_that_it_once_lacked(tuning):
    edit_json(
        "base/generation_config.json",
        repetition_penalty=1.5,
        suppress_tokens=[3],
        typical_p=0.5,
        do_sample=True,
    )
    tuning.train("training.train_steps=1")
    path = Path("run/step_1/model").rename("stored") / "config.json"
    config = json.loads(path.read_text())
    del config["inference"]["repetition_penalty"]
    config["lineage"]["lacking"] += ["repetition_penalty", "suppress_tokens"]
    path.write_text(json.dumps(config))
    stored = open_model("stored")
    assert (stored.description.inference.repetition_penalty, stored.lacking) == (1.5, ["typical_p"])


def test_gguf_carries_the_sampling_defaults(tuning):
    from gguf import GGUFReader

    edit_json(
        "base/generation_config.json", do_sample=True, temperature=0.5, top_k=20, repetition_penalty=1.25
    )
    fields = GGUFReader(trainkit.export("base", "a.gguf", format="gguf")).fields
    found = {name.rpartition(".")[2]: each.contents() for name, each in fields.items() if "sampling" in name}
    assert found == {
        "top_k": 20,
        "top_p": 1,
        "min_p": 0,
        "temp": 0.5,
        "penalty_repeat": 1.25,
        "penalty_last_n": -1,
    }


def test_asking_for_more_results_keeps_the_first(trained):
    lines = [source for source, _ in sentence_pairs(60, seed=5)]
    one, five = (list(trainkit.predict(trained.run, lines, alpha=3, n_best=each)) for each in (1, 5))
    assert one == five[::5]


def test_equal_prompts_get_samples_of_their_own_under_any_batching(tuning):
    options = {"chat": False, "temperature": 2, "seed": 1, "max_length": 6}
    samples = list(trainkit.predict("base", ["a", "b", "a", "a"], **options))
    # Different bytes can print alike, but their scores differ.
    assert len(set(trainkit.predict("base", ["a", "b", "a", "a"], with_score=True, **options))) == 4
    assert list(trainkit.predict("base", ["a", "a", "a"], batch_size=1, **options)) == [
        samples[0],
        *samples[2:],
    ]


@pytest.mark.parametrize(("patience", "which"), [(9, "best"), (0, "latest")])
def test_under_early_stopping_a_run_is_its_best_step(project, caplog, patience, which):
    project.write_pairs("valid", [("red", "Hund Hund Hund")])
    project.write_pairs("train", [("red", "rot")] * 50 + [("dog", "Hund")])
    keys = f"training={{valid_steps: 1, early_stopping: {patience}, learning_rate: 0.02}}"
    result = project.train(keys, "training={dropout: 0, attention_dropout: 0, train_steps: 8}")
    step = result.best_step if which == "best" else result.step
    caplog.set_level("INFO", "trainkit")
    assert (
        result.best_step < result.step and trainkit.evaluate("run", "valid.src", "valid.tgt")["step"] == step
    )
    assert f"Using step {step} of run, its {which}" in caplog.text


@pytest.mark.parametrize("keys", [[], ["data.valid="]])
def test_a_run_does_not_finish_at_an_infinite_perplexity(project, keys):
    with pytest.raises(RunError, match=r"perplexity .* is not finite"):
        project.train("training={optim: sgd, learning_rate: 300, max_grad_norm: 0, train_steps: 2}", *keys)


def test_a_diverged_model_gives_errors_not_blanks(tuning):
    tensors = load_file("base/model.safetensors")
    save_file(
        tensors | {"model.norm.weight": torch.full_like(tensors["model.norm.weight"], 3e38)},
        "base/model.safetensors",
    )
    with pytest.raises(UserError, match="line 1 gets no finite score"):
        list(trainkit.predict("base", ["a"]))
    with pytest.raises(RunError, match="no finite perplexity"):
        trainkit.evaluate("base", "valid.jsonl")


@pytest.mark.parametrize(
    ("line", "language", "tokenizer"),
    [
        ("一只狗在花园里跑。", None, "zh"),
        ("Linux kernel 5.4 版本", "zho_Hans", "zh"),
        ("สุนัขวิ่งในสวน", None, "char"),
        ("Ein Hund rennt im Garten, 犬.", "de", "13a"),
    ],
)
def test_bleu_splits_text_as_its_language_needs(line, language, tokenizer):
    lines = [line, line + line]
    scorer = BLEU(tokenize=tokenizer)
    expected = scorer.corpus_score([line, line], [lines]).score
    figures = corpus_scores(["bleu"], [line, line], lines, language)
    assert figures == {"bleu": expected, "bleu_signature": str(scorer.get_signature())} and expected > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tgt-lang fr", "has no language tokens"),
        ("-model_path a -model_path b", "more than once"),
        ("--src a", "more than once"),
    ],
)
def test_a_flag_that_could_not_act_is_an_error(trained, capsys, flags, message):
    assert run(["predict", str(trained.run), "--src", str(trained.folder / "valid.src"), *flags.split()]) == 2
    assert message in capsys.readouterr().err
