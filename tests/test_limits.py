"""Past each limit comes a short message, in a process whose memory and processor time are capped."""

import gzip
import json
import resource
import subprocess
import sys

import pytest

import trainkit
from tests.marks import slow
from tests.support import write_lines
from trainkit.readers.examples import read_examples
from trainkit.readers.lines import MAX_LINE_BYTES, read_lines

MIB = 2**20
CHECK = ("check", "-c", "recipe.yaml")


def refusal(*arguments, memory=512 * MIB):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    command = [sys.executable, "-m", "trainkit", *map(str, arguments)]
    done = subprocess.run(command, preexec_fn=cap, capture_output=True, text=True)
    assert done.returncode == 2 and len(done.stderr) < 2000, done.stderr[-2000:]
    return " ".join(done.stderr.split())


def endless(path, start, piece):
    """4 GiB once it is unpacked."""
    block = gzip.compress(piece * (4 * MIB // len(piece)), mtime=0)
    path.write_bytes(gzip.compress(start, mtime=0) + block * 1024)


def sparse(path, start):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(2**32)


def laughs(seed, form):
    levels = (f"l{n + 1}: &l{n + 1} {form.format(', '.join([f'*l{n}'] * 9))}" for n in range(12))
    return "\n".join([f"l0: &l0 {seed}", *levels])


RECIPES = {
    "aliases": lambda: laughs("[ha]", "[{}]"),
    "merges": lambda: laughs("{ha: ha}", "{{<<: [{}]}}"),
    "long aliases": lambda: laughs("ha" * 50_000, "[{}]"),
    "nesting": lambda: "a: " + "[" * MIB,
    "values": lambda: "a: [" + "b," * (3 * MIB) + "]",
    "keys": lambda: json.dumps({f"token{number}": number for number in range(2000)}),
}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("aliases", "grows past 200,000 values"),
        ("nesting", "recipe.yaml:1: the recipe is nested over 32 levels"),
        slow("merges", "grows past 200,000 values"),
        slow("long aliases", "grows past 33,554,432 characters"),
        slow("values", "recipe.yaml:1: the recipe has over 200,000 values"),
        slow("keys", "over 1,000 problems; is it a recipe?"),
    ],
)
def test_a_recipe(project, name, message):
    project.recipe_file.write_text(RECIPES[name]())
    assert message in refusal(*CHECK)


def test_a_recipes_size(project):
    sparse(project.recipe_file, b"seed: 1\n")
    assert "recipe.yaml: is over 8 MiB" in refusal(*CHECK)


@pytest.mark.parametrize("width", [1, slow(2)])
def test_extends(project, width):
    """Of width 2, the files would be reached 2^120 times."""
    for depth in range(120):
        write_lines(project.folder / f"{depth}.yaml", [f"extends: {[f'{depth + 1}.yaml'] * width}"])
    assert "extends: includes more than 100 files" in refusal(*CHECK, "extends=0.yaml")


@pytest.mark.parametrize(
    ("name", "start", "piece", "message"),
    [
        ("a.txt.gz", b"short\n", b"long ", "a.txt.gz:2: this line is over 8 MiB"),
        ("a.jsonl.gz", b'{"src": ', b"[", ":1: lists and objects are nested over 64 levels"),
        slow("a.jsonl.gz", b'{"rows": [', b'{"src": "a short text", "tgt": "and another"},', "row is over"),
        slow("a.csv.gz", b'src,tgt\n"a,b\n', b"a short text,and another\n", ":2: a quote in this row is not"),
        slow("a.fasta.gz", b">one\n", b"ACGT" * 20 + b"\n", ":1: this FASTA record is over 8 MiB"),
    ],
    ids=["line", "nesting", "json row", "csv row", "fasta record"],
)
def test_a_corpus(project, name, start, piece, message):
    endless(project.folder / name, start, piece)
    paths = f"path: {name}" if ".json" in name or ".csv" in name else f"path_src: {name}, path_tgt: {name}"
    assert message in refusal(*CHECK, f"data.other={{{paths}}}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start", "message"),
    [
        ("model.safetensors", (90 * MIB).to_bytes(8, "little") + b"{", "its header is over 32 MiB"),
        ("config.json", b"{", "config.json: is over 256 MiB"),
        ("tokenizer.json", b"{", "tokenizer.json: is over 256 MiB"),
    ],
    ids=["header", "config", "tokenizer"],
)
def test_a_published_models_files(tuning, name, start, message):
    (path,) = tuning.folder.glob(f"*/{name}")
    sparse(path, start)
    source = write_lines(tuning.folder / "in.txt", ["a"])
    assert message in refusal("predict", path.parent, "--src", source, "--device", "cpu", memory=2048 * MIB)


def test_what_is_at_a_limit_is_read(project):
    line = write_lines(project.folder / "long", ["x" * MAX_LINE_BYTES])
    assert [len(each) for each in read_lines(line)] == [MAX_LINE_BYTES]
    for depth in range(100):
        write_lines(project.folder / f"{depth}.yaml", [f"extends: {depth + 1}.yaml" * (depth < 99)])
    project.recipe("extends=0.yaml")
    table = project.folder / "a.jsonl"
    write_lines(table, ['{"text": "a", "b": ' + "[" * 63 + "]" * 63 + "}"])
    assert list(read_examples(table, {})) == [(1, {"text": "a"})]
    write_lines(table, ['{"text": "a", "b": ' + "[" * 64 + "]" * 64 + "}"])
    with pytest.raises(trainkit.errors.UserError, match="nested over 64"):
        list(read_examples(table, {}))


def test_a_deep_override(project):
    with pytest.raises(trainkit.errors.UserError, match="is not an override"):
        project.recipe("a." * 5000 + "b=1")
