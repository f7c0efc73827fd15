import gzip
import os

import pytest

from tests.support import write_lines
from trainkit.config.sections.data import CorpusConfig
from trainkit.data.corpus import corpora
from trainkit.data.corpus.corpora import open_corpus
from trainkit.data.corpus.index import IndexCache
from trainkit.errors import UserError


def opened(tmp_path, workers=0, **keys):
    paths = {key: str(tmp_path / value) if key.startswith("path") else value for key, value in keys.items()}
    return open_corpus("main", CorpusConfig(**paths), [], tmp_path / "cache", workers)


def texts(spans, side="src"):
    return [record.texts[side] for span in spans for record in span.records()]


@pytest.fixture
def shards(tmp_path):
    """Files of awkward sizes, whose target side is compressed. Returns all source lines."""
    everything = []
    for number, size in enumerate([300, 0, 256, 1, 700]):
        lines = [f"{number}-{line}" for line in range(size)]
        write_lines(tmp_path / "src" / f"{number}.txt", lines)
        target = write_lines(tmp_path / "tgt" / f"{number}.gz", [f"to {line}" for line in lines])
        target.write_bytes(gzip.compress(target.read_bytes()))
        everything += lines
    (tmp_path / "src" / ".DS_Store").write_bytes(b"\0\0\0")
    return everything


@pytest.mark.parametrize("workers", [0, 2])
def test_each_epoch_holds_each_pair_once_in_a_new_order(tmp_path, monkeypatch, shards, workers):
    monkeypatch.setattr(corpora, "_WORTH_WORKERS_BYTES", 0)
    corpus, size = opened(tmp_path, workers, path_src="src", path_tgt="tgt/*.gz"), len(shards)
    both = texts(corpus.shuffled(0, 2 * size, seed=1))
    assert texts(corpus.in_order("train")) == shards
    assert sorted(both[:size]) == sorted(both[size:]) == sorted(shards)
    assert shards != both[:size] != both[size:]
    assert texts(corpus.shuffled(0, 2 * size, seed=1), "tgt") == [f"to {line}" for line in both]
    for start, stop in [(0, 1), (255, 257), (700, size + 300), (size, size + 1)]:
        assert texts(corpus.shuffled(start, stop, seed=1)) == both[start:stop]


def test_an_index_is_reused_until_its_file_changes(tmp_path, monkeypatch):
    path = write_lines(tmp_path / "text", ["a", "b"])
    first = opened(tmp_path, path_src="text").fingerprint
    with monkeypatch.context() as patch:
        patch.setattr(IndexCache, "build", lambda *_: pytest.fail("the file was indexed again"))
        assert opened(tmp_path, path_src="text").fingerprint == first
    status = path.stat()
    write_lines(path, ["c", "d"])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert texts(opened(tmp_path, path_src="text").in_order("train")) == ["c", "d"]


def test_a_damaged_cache_is_rebuilt(tmp_path, shards):
    opened(tmp_path, path_src="tgt")
    for pattern in ("*.blocks", "*.json"):
        for path in (tmp_path / "cache").rglob(pattern):
            path.write_bytes(path.read_bytes()[:10])
        assert len(texts(opened(tmp_path, path_src="tgt").in_order("train"))) == len(shards)


def test_a_file_that_changes_while_in_use_is_never_misread(tmp_path):
    path = write_lines(tmp_path / "text", ["a", "b"])
    corpus = opened(tmp_path, path_src="text")
    write_lines(path, ["c", "d"])
    with pytest.raises(UserError, match="text changed while it was in use"):
        texts(corpus.in_order("train"))


def test_unequal_sides_name_both_files_and_counts(tmp_path, shards):
    write_lines(tmp_path / "src" / "2.txt", ["short"])
    with pytest.raises(UserError, match=r"2\.txt has 1 lines, but .*2\.gz has 256"):
        opened(tmp_path, path_src="src", path_tgt="tgt")


def test_an_empty_corpus_is_named(tmp_path):
    write_lines(tmp_path / "nothing", [])
    with pytest.raises(UserError, match="nothing holds no lines"):
        opened(tmp_path, path_src="nothing")


@pytest.mark.parametrize(
    ("key", "held_out"), [("path_src", range(9, 600, 10)), ("path_txt", range(540, 600))]
)
def test_valid_fraction_holds_out_a_fixed_share(tmp_path, key, held_out):
    write_lines(tmp_path / "text", range(600))
    corpus = opened(tmp_path, **{key: "text"}, valid_fraction=0.1)
    assert list(map(int, texts(corpus.in_order("valid")))) == list(held_out)
    assert sorted(map(int, texts(corpus.shuffled(600, 1200, seed=4)))) == sorted({*range(600)} - {*held_out})
