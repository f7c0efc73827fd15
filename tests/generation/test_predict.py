import json
import shutil
from itertools import product
from random import Random

import pytest

import trainkit
from tests.support import LANGUAGE_MODEL, SUBWORDS, WORDS, sentence_pairs, write_lines
from trainkit.cli.predict import predict_files
from trainkit.errors import UserError
from trainkit.generation.generator import Generator

# Each is there once, as a line that comes again is sampled anew.
LINES = [*dict.fromkeys(source for source, _ in sentence_pairs(40, seed=5)), "", "an unknown word"]
SEARCHES = [{"beam_size": 1}, {"beam_size": 4}, {"top_k": 5, "temperature": 1.5, "seed": 3}]


def predict(model, lines, **keys):
    return list(trainkit.predict(model, lines, device="cpu", **keys))


def assert_independent_of_batching(model, keys):
    expected = predict(model, LINES, batch_size=1, **keys)
    assert len(set(expected)) > 5
    assert predict(model, LINES, batch_size=7, **keys) == expected
    assert predict(model, LINES, batch_size=5000, batch_type="tokens", **keys) == expected
    order = Random(0).sample(range(len(LINES)), len(LINES))
    assert predict(model, [LINES[at] for at in order], batch_size=6, **keys) == [expected[at] for at in order]


@pytest.mark.parametrize("keys", SEARCHES)
def test_translations_depend_on_neither_batch_size_nor_order(trained, keys):
    assert_independent_of_batching(trained.run, keys)


def test_continuations_depend_on_neither_batch_size_nor_order(project):
    project.train(*LANGUAGE_MODEL, *SUBWORDS[:2], "model.position_encoding_type=Rotary")
    for keys in SEARCHES:
        assert_independent_of_batching(project.run, keys | {"min_length": 3, "max_length": 8})


def test_the_model_has_learnt_its_task(trained):
    right = [got == WORDS[word] for word, got in zip(WORDS, predict(trained.run, list(WORDS)), strict=True)]
    assert sum(right) >= 10


def test_blank_lines_keep_their_places_among_n_best_outputs(trained):
    outputs = predict(trained.run, ["dog", "", "red cat"], n_best=2, with_score=True)
    texts, scores = zip(*(line.split("\t") for line in outputs), strict=True)
    assert [bool(text) for text in texts[::2]] == [True, False, True]
    assert texts[0] != texts[1]
    assert float(scores[0]) >= float(scores[1])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "prompt\ndog\n\ncat\n\n"),
        ("a.csv", 'prompt\ndog\n""\ncat\n""\n'),
        ("a.csv", "id,prompt\n1,dog\n,\n\n3,cat\n4,\n\n"),
        ("a.tsv", "id\tprompt\n1\tdog\n\t\n3\tcat\n4\t\n"),
        ("a.jsonl", '{"prompt": "dog"}\n{"prompt": ""}\n\n{"prompt": "cat"}\n{"prompt": null}\n'),
        ("a.parquet", {"prompt": ["dog", "", "cat", None]}),
    ],
)
def test_every_row_of_a_table_gets_its_line(trained, tmp_path, name, content):
    if isinstance(content, str):
        (tmp_path / name).write_text(content)
    else:
        table = pytest.importorskip("pyarrow").table(content)
        pytest.importorskip("pyarrow.parquet").write_table(table, tmp_path / name)
    expected = predict(trained.run, ["dog", "", "cat", ""])
    assert predict(trained.run, tmp_path / name, fields={"prompt": "prompt"}) == expected


def test_a_line_over_the_limit_is_translated_in_pieces_and_named(trained, caplog):
    outputs = predict(trained.run, ["dog", "cat " * 30, "red"], name="test.src")
    assert outputs[1] == " ".join(predict(trained.run, ["cat " * 15] * 2))
    assert len(outputs) == 3
    assert "test.src: line 2: translated in pieces, being over 24 tokens" in caplog.text


def test_length_limits_and_the_ban_on_unknown_tokens(project):
    project.train("tgt_vocab_size=5", "training.train_steps=30")
    line = ["red green small large dog cat house"]
    assert "<unk>" in predict(project.run, line, min_length=3)[0]
    assert "<unk>" not in predict(project.run, line, min_length=3, ban_unk_token=True)[0]
    assert len(predict(project.run, line, min_length=30, max_length=30)[0].split()) == 30


def test_the_ratio_limits_a_translation_by_its_own_source(project):
    project.train("training.learning_rate=0", "model.generator_bias=false")
    lengths = [
        len(each.split()) for each in predict(project.run, LINES[:20], beam_size=1, max_length_ratio=1)
    ]
    assert max(found - len(line.split()) for found, line in zip(lengths, LINES, strict=False)) == 5


def test_learned_positions_limit_the_output(project):
    project.train(*LANGUAGE_MODEL, "model.embeddings={position_encoding_type: Learned, n_positions: 10}")
    assert [len(each.split()) for each in predict(project.run, ["", "dog cat"], min_length=50)] == [10, 8]
    with pytest.raises(UserError, match="input:2: this line has 21 tokens, and the model reads 10"):
        predict(project.run, ["dog", "dog " * 20])


def test_saved_defaults_hold_until_the_caller_chooses(project):
    project.train("inference={top_k: 6, temperature: 3, seed: 1, min_length: 4, max_length: 4}")
    sampled = predict(project.run, LINES[:9])
    assert {len(each.split()) for each in sampled} == {4}
    assert sampled != predict(project.run, LINES[:9], seed=2)
    assert predict(project.run, LINES[:9], beam_size=1) == predict(project.run, LINES[:9], top_k=1) != sampled


def test_a_temperature_of_one_samples_unless_a_beam_is_asked_for_too(project):
    project.train("inference={beam_size: 3, max_length: 4}")
    lines, options = LINES[:9], write_lines(project.folder / "options.yaml", ["beam_size: 2"])
    sampled, searched = (predict(project.run, lines, **keys) for keys in ({"top_p": 1, "seed": 1}, {}))
    assert predict(project.run, lines, temperature=1, seed=1) == sampled != searched
    assert predict(project.run, lines, temperature=1, beam_size=3) == searched
    assert project.recipe("inference={temperature: 1, beam_size: 1}").inference.strategy == "greedy"
    flags = {"model_path": "run", "src": str(write_lines(project.folder / "in", lines)), "output": "out"}
    predict_files(options, [], flags | {"temperature": 1.0, "seed": 1}, force=False)
    assert project.lines("out") == sampled


def test_force_overwrites_an_earlier_output_but_no_file_of_the_run(project):
    project.train(*SUBWORDS, "training.save_checkpoint_steps=3")
    (project.folder / "link").symlink_to(project.run / "metrics.jsonl")
    files = {each: each.read_bytes() for each in project.run.rglob("*") if each.is_file()}
    assert {"recipe.yaml", "tokenizer", "step_3"} <= {
        each.relative_to(project.run).parts[0] for each in files
    }
    flags = {"model_path": "run", "src": str(write_lines(project.folder / "in", ["dog"])), "max_length": 2}
    for model, output in product(["run", "run/latest", "run/step_6/model"], [*files, "link"]):
        with pytest.raises(UserError, match="choose another --output"):
            predict_files(None, [], flags | {"model_path": model, "output": str(output)}, force=True)
    assert {each: each.read_bytes() for each in files} == files
    earlier = write_lines(project.run / "test.out", ["an", "earlier", "output"])
    predict_files(None, [], flags | {"output": str(earlier)}, force=True)
    assert earlier.read_text().count("\n") == 1


def test_a_model_folder_works_anywhere_on_its_own(project, tmp_path_factory):
    project.train(*SUBWORDS)
    expected = predict(project.run, LINES[:5])
    assert predict(project.run / "step_6", LINES[:5]) == predict(project.run / "best", LINES[:5]) == expected
    moved = shutil.copytree(project.run / "step_6" / "model", tmp_path_factory.mktemp("moved") / "model")
    shutil.rmtree(project.run)
    assert predict(moved, LINES[:5]) == expected
    assert str(project.folder) not in (moved / "config.json").read_text()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config["architecture"]["decoder"].update(layers=2), "lacks tensor decoder.layers.1"),
        (lambda config: config["architecture"].update(generator_bias=False), "surplus tensor generator.bias"),
        (lambda config: config["architecture"]["decoder"].update(transformer_ff=8), r"is \[48, 32\], not"),
        (lambda config: config.update(format_version=99), "upgrade trainkit"),
        (lambda config: config.pop("special_tokens"), "is damaged"),
        (lambda config: config.pop("format"), "model_type is missing"),
    ],
)
def test_a_model_folder_that_does_not_add_up_is_refused(trained, tmp_path, edit, message):
    folder = shutil.copytree(trained.run / "latest" / "model", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        predict(folder, ["dog"])


def test_a_repeated_line_s_first_sample_does_not_depend_on_their_number(tuning):
    keys = {"temperature": 2, "seed": 1, "max_length": 6}
    one, three = (predict("base", ["red"] * 2, n_best=count, **keys) for count in (1, 3))
    assert one == three[::3] and len(set(three)) == 6


def test_lines_join_before_the_batch_is_empty_and_within_its_size(trained, monkeypatch):
    step, sizes = Generator.step, []

    def counting(generator, **keys):
        sizes.append((sum(len(each.states) for each in generator._running), len(generator._waiting)))
        return step(generator, **keys)

    monkeypatch.setattr(Generator, "step", counting)
    predict(trained.run, LINES, batch_size=12)
    assert max(map(sum, sizes)) == 12
    assert any(running and joining for running, joining in sizes)
