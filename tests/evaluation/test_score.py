"""`trainkit score` against sacreBLEU's own command, and `predict --tgt` against a search's scores."""

import json
import math
import re
import subprocess
import sys
import unicodedata
from random import Random

import pytest

import trainkit
from tests.support import sentence_pairs, write_lines
from trainkit.cli.main import run
from trainkit.errors import UserError

REFERENCES = [target for _, target in sentence_pairs(60, seed=3)]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "ref", REFERENCES)
    for name, share in (("a", 0.3), ("b", 0.27), ("c", 0.1)):
        random = Random(name)
        lines = (" ".join(word for word in each.split() if random.random() > share) for each in REFERENCES)
        write_lines(tmp_path / name, lines)


def test_scores_intervals_p_values_and_signatures_are_sacrebleus(capfd):
    command = "sacrebleu ref -i a b c -m bleu chrf ter --paired-bs -f text -w 4 -q"
    done = subprocess.run(
        [sys.executable, "-m", *command.split()], capture_output=True, text=True, check=True
    )
    assert run(["score", "--ref", "ref", "--hyp", "a", "--hyp", "b", "--hyp", "c", "--json"]) == 0
    ours = json.loads(capfd.readouterr().out)
    found = [system[key] for system in ours["systems"] for key in ("bleu", "chrf", "ter")]
    printed = [(f"{each['score']:.4f}", f"{each['ci']:.4f}") for each in found]
    assert printed == re.findall(r"([\d.]+) \([\d.]+ ± ([\d.]+)\)", done.stdout)
    assert [f"{each['p_value']:.4f}" for each in found[3:]] == re.findall(r"\(p = ([\d.]+)\)", done.stdout)
    assert ours["signatures"]["bleu"].startswith("nrefs:1|bs:1000|seed:12345|case:mixed|eff:no|tok:13a")
    assert ours["systems"][2]["bleu"]["p_value"] < 0.01 < ours["systems"][1]["bleu"]["p_value"]


def test_a_metric_in_python_is_tested_too_and_a_system_does_not_differ_from_itself(tmp_path, capfd):
    code = "share = lambda completions, prompts: [len(a) / len(b) for a, b in zip(completions, prompts)]"
    (tmp_path / "mine.py").write_text(code)
    systems = trainkit.score("ref", ["a", "a", "c"], src="ref", metrics=["chrf", "mine.py:share"])["systems"]
    shares = [
        len(a) / len(b)
        for a, b in zip((tmp_path / "a").read_text("utf-8").splitlines(), REFERENCES, strict=True)
    ]
    assert systems[0]["share"]["score"] == pytest.approx(sum(shares) / 60)
    assert systems[1]["share"]["p_value"] == systems[1]["chrf"]["p_value"] == 1
    assert systems[2]["share"]["p_value"] < 0.01
    assert run(["score", "--ref", "ref", "--hyp", "a", "--hyp", "c"]) == 0 and ")*" in capfd.readouterr().out


def test_a_file_as_windows_saves_it_scores_the_same(tmp_path):
    wanted = trainkit.score("ref", "a")
    (tmp_path / "ref").write_bytes("".join(f"{each}\r\n" for each in [*REFERENCES, "", ""]).encode("utf-16"))
    assert trainkit.score("ref", "a") == wanted
    write_lines(tmp_path / "upper", map(str.title, REFERENCES))
    found = trainkit.score(["a", "ref"], "upper", metrics=["bleu"], lowercase=True, tokenize="none")
    assert (
        found["systems"][0]["bleu"]["score"] == pytest.approx(100)
        and "case:lc" in found["signatures"]["bleu"]
    )


def test_differences_that_no_editor_shows_get_a_warning(tmp_path, caplog):
    trainkit.score("ref", "a", metrics=["chrf"])
    assert not caplog.text
    lines = [unicodedata.normalize("NFD", each) for each in REFERENCES]
    write_lines(tmp_path / "own", [lines[0], f"\x1b[1m{lines[1]}", *lines[2:]])
    trainkit.score("ref", "own", metrics=["chrf"])
    assert "own writes ä as several code points, and ref as one" in caplog.text
    assert "own:2: has the control character U+001B" in caplog.text


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        (REFERENCES[1:], {}, "own has 59 lines, and ref has 60"),
        ([*REFERENCES, "", "more"], {}, "own has 62 lines"),
        (REFERENCES, {"metrics": ["meteor"]}, "`meteor` is not a metric"),
        (REFERENCES, {"tokenize": "moses"}, "not a tokenizer"),
        (REFERENCES, {"metrics": ["ter"], "lowercase": True}, "has no effect"),
        (REFERENCES, {"metrics": ["final_number"]}, "reference 1 ends in no plain number"),
    ],
)
def test_what_cannot_be_scored_is_refused(tmp_path, lines, options, message):
    with pytest.raises(UserError, match=message):
        trainkit.score("ref", write_lines(tmp_path / "own", lines).name, **options)


def scores_of(lines):
    return [float(each.rpartition("\t")[2]) for each in lines]


@pytest.mark.parametrize("penalty", ["avg", "none"])
def test_a_given_translation_gets_the_score_of_the_search_that_finds_it(trained, tmp_path, capfd, penalty):
    sources = trained.lines("valid.src")
    found = list(trainkit.predict(trained.run, sources, with_score=True, length_penalty=penalty))
    write_lines(tmp_path / "found", (each.partition("\t")[0] for each in found))
    command = [
        "predict",
        trained.run,
        "--src",
        trained.folder / "valid.src",
        "--tgt",
        "found",
        "--length-penalty",
        penalty,
    ]
    assert run(list(map(str, command))) == 0
    assert scores_of(capfd.readouterr().out.splitlines()) == pytest.approx(scores_of(found), abs=2e-4)


@pytest.mark.parametrize("family", ["m2m_100", "marian"])
def test_a_published_models_scores_are_transformers(tmp_path, family):
    import torch
    import transformers

    from tests.hf_models import load_oracle
    from tests.tuning import write_published

    write_published(tmp_path / "model", family)
    languages = {"src_lang": "eng_Latn", "tgt_lang": "deu_Latn"} if family == "m2m_100" else {}
    inputs = transformers.AutoTokenizer.from_pretrained("model", **languages)(
        "the dog", text_target="der Hund", return_tensors="pt"
    )
    with torch.no_grad():
        table = load_oracle(tmp_path / "model")(**inputs).logits[0].log_softmax(1)
    wanted = table.gather(1, inputs["labels"].T)[bool(languages) :].sum().item()
    ours = trainkit.predict("model", ["the dog"], tgt=["der Hund"], length_penalty="none", **languages)
    assert scores_of(ours) == pytest.approx([wanted], abs=2e-4)


def test_pairs_that_cannot_be_scored_are_named(trained, caplog):
    scores = scores_of(trainkit.predict(trained.run, ["dog", "", "dog " * 30], tgt=["Hund"] * 3))
    assert list(map(math.isnan, scores)) == [False, True, True] and "2 pair(s), from line 2" in caplog.text
    with pytest.raises(UserError, match="one has no line 2"):
        list(trainkit.predict(trained.run, ["dog", "cat"], tgt=["Hund"]))
    with pytest.raises(UserError, match="input 1 is a conversation"):
        list(trainkit.predict(trained.run, [[{"role": "user", "content": "dog"}]], tgt=["Hund"]))
    with pytest.raises(UserError, match="beam_size has no effect with --tgt"):
        trainkit.predict(trained.run, ["dog"], tgt=["Hund"], beam_size=3)
