"""Tables and chat templates, from the recipe to the batch and on to `predict`."""

import csv
import io
import json

import pytest
import torch
import transformers

import trainkit
from tests.hf_models import load_oracle
from tests.support import LANGUAGE_MODEL, write_lines
from tests.tuning import write_rows
from trainkit.cli.main import run
from trainkit.errors import UserError

TURNS = [
    ("system", "be brief"),
    ("user", "red dog"),
    ("assistant", "red dog"),
    ("user", "more"),
    ("assistant", "no"),
]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
SHAREGPT = [
    {"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text} for role, text in TURNS
]


def first_example(tuning, *overrides):
    example = trainkit.preview(tuning.recipe_file, overrides, count=1)["examples"][0]
    ids = [example["input_ids"][0], *example["target_ids"]]
    return ids, [
        token for token, scored in zip(example["target_ids"], example["loss_mask"], strict=True) if scored
    ]


@pytest.mark.parametrize("row", [{"messages": MESSAGES}, {"conversations": SHAREGPT}])
@pytest.mark.parametrize(
    ("family", "trained"), [("llama", "red dog</s> no</s>"), ("qwen3", "red dog<|im_end|>no<|im_end|>")]
)
def test_the_ids_are_the_templates_and_only_replies_are_trained(make_tuning, family, trained, row):
    tuning = make_tuning(family)
    write_rows(tuning.folder / "train.jsonl", [row])
    tokenizer, (ids, scored) = transformers.AutoTokenizer.from_pretrained(tuning.base), first_example(tuning)
    assert ids == tokenizer.apply_chat_template(MESSAGES)["input_ids"]
    assert tokenizer.decode(scored) == trained
    assert first_example(tuning, "training.zero_out_prompt_loss=false") == (ids, ids[1:])


def test_every_kind_of_table_gives_the_same_run(tuning):
    import pyarrow.parquet

    rows = [
        {"q": each["prompt"], "a": each["response"]} for each in map(json.loads, tuning.lines("train.jsonl"))
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "t.parquet")
    (tuning.folder / "t.json").write_text(json.dumps(rows, indent=1))
    for name, delimiter in (("t.csv", ","), ("t.tsv", "\t")):
        with (tuning.folder / name).open("w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows(
                [("a", "q"), *((row["a"], row["q"]) for row in rows)]
            )
    write_rows(
        tuning.folder / "alpaca.jsonl", ({"instruction": row["q"], "output": row["a"]} for row in rows)
    )
    expected = trainkit.preview(tuning.recipe_file, count=48)
    assert trainkit.preview(tuning.recipe_file, ["data.main.path=alpaca.jsonl"], count=48) == expected
    for name in ("t.parquet", "t.json", "t.csv", "t.tsv"):
        keys = [f"data.main={{path: {name}, fields: {{prompt: q, response: a}}}}"]
        assert trainkit.preview(tuning.recipe_file, keys, count=48) == expected


def test_examples_that_leave_nothing_to_train_are_counted_and_none_left_is_an_error(tuning):
    long, fine = "red dog " * 30, {"prompt": "cat", "response": "Katze"}
    rows = [fine, fine | {"prompt": long}, fine | {"response": long}, fine | {"response": " "}]
    write_rows(tuning.folder / "train.jsonl", rows)

    def dropped(*overrides):
        return trainkit.preview(tuning.recipe_file, ["training.context_length=40", *overrides])["dropped"][
            "main"
        ]

    assert dropped() == {"overlong": 2, "empty": 1}
    assert dropped("training.overlong=truncate") == {"all_prompt": 1, "truncated": 1, "empty": 1}
    with pytest.raises(UserError, match="main"):
        tuning.train("training={context_length: 5, overlong: truncate}")


def test_a_bad_row_is_named_by_file_and_line(tuning):
    good = {"messages": MESSAGES}
    for bad, message in (
        ({"messages": MESSAGES[:2]}, "no assistant turn"),
        ({"messages": [{"role": "tool", "content": "4"}, *MESSAGES[1:]]}, "there is no role tool"),
    ):
        write_rows(tuning.folder / "train.jsonl", [good, good, bad])
        with pytest.raises(UserError, match=rf"train.jsonl:3: .*{message}"):
            tuning.train()


def test_without_a_template_a_prompt_is_plain_text_and_conversations_are_refused(tuning):
    write_rows(tuning.folder / "train.jsonl", [{"prompt": "red dog", "response": "no"}])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuning.base)
    reply = [*tokenizer("no", add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    assert first_example(tuning, "chat_template=none") == (tokenizer("red dog\n").input_ids + reply, reply)
    write_rows(tuning.folder / "train.jsonl", [{"messages": MESSAGES}])
    with pytest.raises(UserError, match="no chat template"):
        tuning.train("chat_template=none")


def generated(model, tokenizer, ids, **options):
    output = model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False, **options)[0]
    reply = output if model.config.is_encoder_decoder else output[len(ids) :]
    return tokenizer.decode(reply, skip_special_tokens=True).strip()


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_predict_prompts_as_training_did(make_tuning, capsys, monkeypatch, family):
    tuning = make_tuning(family)
    write_rows(tuning.folder / "train.jsonl", [{"q": "red dog", "a": "rot"}] * 8)
    tuning.train("data.main.fields={prompt: q, response: a}", "training={train_steps: 30, epochs: 15}")
    model = load_oracle(tuning.export("whole"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuning.folder / "whole")

    def answer(*flags):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"red dog\n")))
        capsys.readouterr()
        assert run(["predict", "run", *flags]) == 0
        return capsys.readouterr().out.splitlines()[0].strip()

    def expected(messages):
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        return generated(model, tokenizer, ids)

    assert answer() == answer("--chat") == answer("--src", "train.jsonl") == expected(MESSAGES[1:2]) == "rot"
    assert answer("--raw") == generated(model, tokenizer, tokenizer("red dog").input_ids)
    assert answer("--system-prompt", "be brief") == expected(MESSAGES[:2])
    assert next(trainkit.predict("run", [MESSAGES])).strip() == expected(MESSAGES[:4])


@pytest.mark.parametrize(
    ("kind", "languages"), [("nllb", ("eng_Latn", "deu_Latn")), ("m2m100", ("en", "de"))]
)
def test_a_multilingual_model_reads_and_writes_as_in_transformers(make_tuning, kind, languages):
    tuning, (source, target) = make_tuning("m2m_100", tokenizer=kind), languages
    model = load_oracle(tuning.base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuning.base, src_lang=source, tgt_lang=target)
    pair, options = tokenizer("red dog", text_target="rot Hund"), {"src_lang": source, "tgt_lang": target}
    files = [
        write_lines(tuning.folder / name, [text]) for name, text in (("s", "red dog"), ("t", "rot Hund"))
    ]
    row, labels = trainkit.evaluate(tuning.base, *files, metrics=[], **options), torch.tensor([pair.labels])
    assert row["nll"] == pytest.approx(
        model(torch.tensor([pair.input_ids]), labels=labels).loss.item(), abs=1e-5
    )
    found = next(trainkit.predict(tuning.base, ["red dog"], beam_size=1, max_length=5, **options))
    assert found == generated(model, tokenizer, pair.input_ids, forced_bos_token_id=pair.labels[0])
    with pytest.raises(UserError, match="--tgt-lang is needed"):
        trainkit.predict(tuning.base, ["red dog"], src_lang=source)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_running_text_is_tokenized_whole(make_tuning, family):
    tuning, text = make_tuning(family), "the quick\n\nbrown fox \n  jumps\n"
    (tuning.folder / "text.txt").write_text(text)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuning.base)
    ids = [*tokenizer(text[:-1], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    opened = torch.tensor([[tokenizer.bos_token_id or tokenizer.eos_token_id, *ids]])
    expected = load_oracle(tuning.base)(opened, labels=opened).loss.item()
    assert trainkit.evaluate(tuning.base, "text.txt", window=200)["nll"] == pytest.approx(expected, abs=1e-5)


def test_a_table_of_pairs_trains_like_two_files(project):
    pairs = zip(project.lines("train.src"), project.lines("train.tgt"), strict=True)
    write_rows(project.folder / "train.jsonl", ({"src": source, "tgt": target} for source, target in pairs))
    project.train()
    project.train("data.main={path_src: null, path_tgt: null, path: train.jsonl}", run="table")
    project.assert_same_run("run", "table")


@pytest.mark.parametrize("masks", [False, True])
def test_a_pair_under_a_language_model_is_a_prompt_and_its_reply(project, masks):
    project.write_pairs("train", [("red dog", "rot Hund")])
    keys = [LANGUAGE_MODEL[0], f"training.zero_out_prompt_loss={masks}"]
    example = trainkit.preview(project.recipe_file, keys)["examples"][0]
    assert example["target"] == ["red", "dog", "rot", "Hund", "</s>"]
    assert example["loss_mask"] == [not masks, not masks, 1, 1, 1]
