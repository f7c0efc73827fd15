import gzip
import runpy
from io import BytesIO
from pathlib import Path

import pytest

import trainkit
from tests.support import write_lines
from trainkit.cli.predict import predict_files
from trainkit.config.sections.data import CorpusConfig
from trainkit.data.corpus import index
from trainkit.data.corpus.corpora import open_corpus
from trainkit.errors import UserError

LINES = [">one", "ACGT", "ac", "", ">none", ">three", "GGGGGGGG", "GGGGGGGG", ">four", "TT"]
CHARACTERS = "transforms=[characters]"


def genes(project, key="path_src"):
    write_lines(project.folder / "genes.fa", LINES)
    return ["model.architecture=transformer_lm", "data=", f"data={{main: {{{key}: genes.fa}}}}"]


def opened(tmp_path, **keys):
    config = CorpusConfig(**{key: str(tmp_path / name) for key, name in keys.items()})
    return open_corpus("main", config, ["characters"], tmp_path / "cache")


def texts(corpus):
    return [record.texts["src"] for span in corpus.in_order("train") for record in span.records()]


def test_records_keep_their_header_lines_across_blocks_and_files(tmp_path):
    sequences = ["A" * (1 + number % 7) + "cg" for number in range(600)]
    text = "\ufeff" + "".join(f">{at}\r\n{each[:2]}\r\n{each[2:]}\r\n" for at, each in enumerate(sequences))
    write_lines(tmp_path / "all" / "a.fa", [text])
    (tmp_path / "all" / "b.fasta.gz").write_bytes(gzip.compress(text.encode()))
    write_lines(tmp_path / "all" / "c.txt", [">text", "ACGT"])
    for _ in ("built", "cached"):
        corpus = opened(tmp_path, path_src="all")
        assert texts(corpus) == [*sequences, *sequences, ">text", "ACGT"]
        places = [span.where(record) for span in corpus.in_order("train") for record in span.records()]
        assert places[600:1200] == [f"{tmp_path}/all/b.fasta.gz:{3 * at + 1}" for at in range(600)]


def test_records_pair_with_lines(tmp_path):
    write_lines(tmp_path / "a.fa", LINES)
    write_lines(tmp_path / "labels", "abcd")
    [span] = opened(tmp_path, path_src="a.fa", path_tgt="labels").in_order("train")
    assert list(span.records())[-1].lines == {"src": 9, "tgt": 4}
    write_lines(tmp_path / "labels", "abc")
    with pytest.raises(UserError, match=r"a\.fa has 4 records, but .*labels has 3 lines"):
        opened(tmp_path, path_src="a.fa", path_tgt="labels")


def test_the_fingerprint_is_of_the_sequences(tmp_path):
    files = {"a.fa": [">a", "AC", "GT"], "b.fna": ["", ">b", "ACGT"], "c.txt": ["ACGT"]}
    one, rewrapped, text = (
        opened(tmp_path, path_txt=write_lines(tmp_path / name, lines).name).fingerprint
        for name, lines in files.items()
    )
    assert one == rewrapped != text


def test_an_index_of_the_same_file_as_text_is_not_trusted(tmp_path, monkeypatch):
    path = write_lines(tmp_path / "a.fa", LINES)
    with monkeypatch.context() as patch:
        patch.setattr(index, "fasta_suffix", lambda _: None)
        patch.setattr(index, "detect_fasta", lambda _, reader: (False, iter(reader)))
        assert texts(opened(tmp_path, path_src="a.fa")) == LINES
    assert len(opened(tmp_path, path_src="a.fa")) == 4
    (tmp_path / "link.txt").symlink_to(path)
    assert texts(opened(tmp_path, path_src="link.txt")) == LINES


def test_each_record_is_an_example_and_a_dropped_one_is_named_by_its_header(project, caplog):
    overrides = [*genes(project), CHARACTERS, "training.context_length=8"]
    examples = trainkit.preview(project.recipe_file, overrides)["examples"]
    assert sorted("".join(each["target"]) for each in examples) == ["ACGTac</s>", "TT</s>"]
    assert "genes.fa:5: this example, and any like it, is dropped for an empty" in caplog.text
    assert "genes.fa:6: this example, and any like it, is dropped as longer" in caplog.text
    assert "giant word" not in caplog.text
    with pytest.raises(UserError, match=r"genes\.fa:5: this record is empty"):
        trainkit.preview(project.recipe_file, [*overrides, "skip_empty_level=error"])


def test_in_running_text_each_record_is_a_document(project):
    overrides = [*genes(project, "path_txt"), CHARACTERS, "training.context_length=32"]
    [window] = trainkit.preview(project.recipe_file, overrides)["examples"]
    assert sorted("".join(window["target"]).split("</s>")) == ["", "ACGTac", "G" * 16, "TT"]
    assert sorted(window["sequence_lengths"]) == [3, 7, 17]


def test_records_that_nothing_splits_are_warned_of(project, caplog):
    trainkit.check(project.recipe_file, genes(project))
    assert caplog.text.count("genes.fa: with no tokenizer, each FASTA record is one giant word") == 1


def test_predict_and_evaluate_read_records(project):
    project.train(*genes(project), CHARACTERS, "training={context_length: 8, num_workers: 1}")
    flags = {"model_path": "run", "src": "genes.fa", "output": "out", "max_length": 4}
    with pytest.raises(UserError, match=r"genes\.fa: record 3 has 17 tokens"):
        predict_files(None, [], flags, force=False)
    write_lines(project.folder / "short.fa", [">a", "ACGT", "ac", ">b", ">c", "TT"])
    predict_files(None, [], flags | {"src": "short.fa"}, force=False)
    assert project.lines("out") == list(trainkit.predict("run", ["ACGTac", "", "TT"], max_length=4))
    sequences = ["ACGTac", "", "G" * 16, "TT"]
    as_lines = trainkit.evaluate("run", write_lines(project.folder / "lines", sequences))
    assert trainkit.evaluate("run", "genes.fa")["nll"] == as_lines["nll"]
    assert trainkit.evaluate("run", "genes.fa", window=8)["tokens"] == 3 + 7 + 17


def test_the_genome_is_fetched_only_if_the_answer_is_fasta(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINKIT_DATA", str(tmp_path))
    fetch = runpy.run_path(str(Path(__file__).parents[2] / "recipes" / "genome" / "fetch.py"))["main"]
    answers = iter([b"Error: busy", b">lambda\nACGT\n"])
    fetch.__globals__["urlopen"] = lambda *_, **__: BytesIO(next(answers))
    with pytest.raises(SystemExit, match="did not answer with FASTA"):
        fetch()
    for _ in ("downloaded", "kept"):
        fetch()
    assert texts(opened(tmp_path, path_src="dna")) == ["ACGT"]
