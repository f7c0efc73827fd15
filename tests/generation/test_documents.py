"""Paragraphs, documents and alignments, with a model that has learnt to translate word for word."""

import json
import re
import subprocess
import sys
from random import Random

import pytest

from tests.generation.test_predict import predict
from tests.serving.support import Server
from tests.support import LANGUAGE_MODEL, WORDS, Project, sentence_pairs, write_lines
from trainkit.cli.predict import predict_files
from trainkit.errors import UserError
from trainkit.readers.words import NEWLINE


def test_a_paragraph_is_translated_sentence_by_sentence(trained):
    sentences = ["red dog runs .", "cat sleeps .", "small house"]
    apart = predict(trained.run, sentences)
    assert predict(trained.run, [" ".join(sentences)]) == [" ".join(apart)]
    assert predict(trained.run, [NEWLINE.join(sentences)]) == [NEWLINE.join(apart)]
    assert predict(trained.run, [" ".join(sentences)], split_sentences=False) != [" ".join(apart)]


def test_a_model_of_paragraphs_gets_them_whole(project):
    project.write_pairs("train", [(f"{source} . dog .", target) for source, target in sentence_pairs(60, 1)])
    project.train()
    keys = {"min_length": 2, "max_length": 2}
    assert len(predict(project.run, ["dog . cat ."], **keys)[0].split()) == 2
    assert len(predict(project.run, ["dog . cat ."], split_sentences=True, **keys)[0].split()) == 4


def test_a_docify_model_gets_joined_lines_whole(project):
    project.train("transforms=[docify]", "transforms_configs.docify={doc_length: 10, max_context: 1}")
    line, keys = [f"dog{NEWLINE}cat"], {"min_length": 1, "max_length": 1, "with_score": True}
    assert predict(project.run, line, **keys) == predict(project.run, line, split_sentences=False, **keys)
    assert predict(project.run, line, **keys) != predict(project.run, line, split_sentences=True, **keys)


@pytest.mark.parametrize("keys", [{"document": True}, {"glossary": {"a": "b"}}, {"split_sentences": True}])
def test_a_language_model_refuses_what_is_for_translation(project, keys):
    project.train(*LANGUAGE_MODEL, "training.train_steps=1")
    with pytest.raises(UserError, match="is for translation models"):
        predict(project.run, ["dog"], **keys)


def test_each_row_of_a_table_is_a_document(trained, tmp_path):
    rows = write_lines(
        tmp_path / "a.jsonl", [json.dumps({"text": each}) for each in ("```\ncat", "- dog\n\n{a}")]
    )
    outputs = predict(trained.run, rows, fields={"prompt": "text"}, document=True, as_jsonl=True)
    assert [json.loads(each)["text"] for each in outputs] == ["```\ncat", "- Hund\n\n{a}"]


def test_line_ends_are_kept_and_an_idle_glossary_is_named(trained, tmp_path, caplog):
    (tmp_path / "in.md").write_bytes(b"- dog\r\n\r\n- cat\r\n")
    flags = {"src": str(tmp_path / "in.md"), "output": tmp_path / "out.md", "document": True}
    flags |= {
        "model_path": str(trained.run),
        "glossary": str(write_lines(tmp_path / "terms", ["Köter\tdog"])),
    }
    predict_files(None, [], flags, force=False)
    assert (tmp_path / "out.md").read_bytes() == b"- Hund\r\n\r\n- Katze\r\n"
    assert "no term is in the input" in caplog.text


def test_the_server_translates_documents_as_predict_does(trained):
    lines, terms = (
        ["# dog", "", "  - red <b>cat</b> {name} runs . small house", "```", "dog", "```"],
        {"cat": "Mieze"},
    )
    wanted = "\n".join(predict(trained.run, lines, document=True, glossary=terms))
    assert all(each in wanted for each in ("# Hund\n\n  - ", "<b>", "Mieze", "{name}", "```\ndog\n```"))
    with Server(trained.run) as server:
        status, reply = server.ask(
            "/translate", {"text": "\n".join(lines), "document": True, "glossary": terms}
        )
        assert (status, reply["translations"][0]["text"]) == (200, wanted)
        [whole] = server.ask("/translate", {"text": "dog . cat"})[1]["translations"]
        assert [whole["text"]] == predict(trained.run, ["dog . cat"])
        assert server.ask("/translate", {"text": "dog", "glossary": {"dog": ""}})[0] == 400


@pytest.fixture(scope="module")
def reversing(tmp_path_factory):
    """It turns the order of the words round, and has no token for the names in its targets."""
    project, random = Project(tmp_path_factory.mktemp("reversing")), Random(0)
    pairs = []
    for _ in range(4000):
        words = [*random.sample([*WORDS, f"name{random.randrange(10**6)}"], random.randint(2, 6))]
        pairs.append(
            (" ".join([*words, "."]), " ".join([*(WORDS.get(each, each) for each in words[::-1]), "."]))
        )
    project.write_pairs("train", pairs)
    schedule = "training={train_steps: 900, learning_rate: 0.004, decay_method: linear, warmup_steps: 50}"
    shape = "model={layers: 2, hidden_size: 48, heads: 4, transformer_ff: 96}"
    keys = "training={batch_size: 384, dropout: 0}", "src_words_min_frequency=5", "tgt_words_min_frequency=5"
    project.train(shape, schedule, *keys, "report_every=100")
    return project.run


@pytest.mark.slow
def test_words_are_aligned_with_their_sources(reversing):
    [line] = predict(reversing, ["red dog sleeps . cat runs ."], report_align=True)
    text, links = line.split(" ||| ")
    assert text == "schläft Hund rot . rennt Katze ."
    assert {"0-2", "1-1", "2-0", "4-5", "5-4"} <= set(links.split())


@pytest.mark.slow
def test_an_unknown_word_is_copied_from_the_source(reversing):
    assert predict(reversing, ["Rex dog runs ."]) == ["rennt Hund <unk> ."]
    assert predict(reversing, ["Rex dog runs ."], replace_unk=True) == ["rennt Hund Rex ."]


@pytest.mark.slow
def test_two_hundred_paragraphs_keep_every_sentence_and_mark(reversing, tmp_path):
    random, lines, wanted = Random(1), [], []
    wraps = ["{}", "{}", "<b>{}</b>", "**{}**", "[{}](https://a.example/b)"]
    for _ in range(200):
        mark, sentences = random.choice(["", "- ", "  * ", "12. ", "> ", "## "]), []
        for _ in range(random.randint(1, 4)):
            words, wrap = random.sample(list(WORDS), random.randint(3, 5)), random.choice(wraps)
            sides = [words, [(WORDS | {"dog": "Köter"})[each] for each in words]]
            kept = random.choice([[], ["{name}"], ["%s"], ["https://a.example/c"]])
            source, target = ([first, wrap.format(second), *rest] for first, second, *rest in sides)
            sentences.append((" ".join([*source, *kept, "."]), target[::-1], kept))
        lines += [mark + " ".join(each[0] for each in sentences), ""]
        wanted.append((mark, sentences))
    write_lines(tmp_path / "in.md", lines)
    write_lines(tmp_path / "terms.tsv", ["dog\tKöter"])
    flags = ["--src", "in.md", "--output", "out.md", "--document", "--glossary", "terms.tsv"]
    subprocess.run([sys.executable, "-m", "trainkit", "predict", reversing, *flags], cwd=tmp_path, check=True)
    outputs = (tmp_path / "out.md").read_text("utf-8").splitlines()
    assert outputs[1::2] == [""] * 200
    for output, (mark, sentences) in zip(outputs[::2], wanted, strict=True):
        assert output.startswith(mark)
        found = re.findall(r"(.*?) \.(?: |$)", output.removeprefix(mark))
        for text, (_, words, kept) in zip(found, sentences, strict=True):
            assert [each for each in text.split() if each not in kept] == words
            assert len(text.split()) == len(words) + len(kept)
