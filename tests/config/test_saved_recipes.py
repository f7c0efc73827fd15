"""Recipes, and the paths in them, as people type and save them."""

from pathlib import Path
from unicodedata import normalize

import pytest

from tests.support import write_lines
from trainkit.config.loading.document import read_file, read_override
from trainkit.config.loading.paths import files_named
from trainkit.errors import UserError


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "r.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_file(tmp_path / "r.yaml").values

    return read


@pytest.mark.parametrize(
    "text",
    [
        "a:\t1\t# why\n\t\n\t# note\nb: [x,\ty]\t\n",
        "---\na: 1\nb:\n-\tx\n- y\n---\n",
        "a: 1  # one\u2028two\nb: [x, y]",
    ],
)
def test_tabs_and_stray_marks_change_nothing(read, text):
    assert read(text) == {"a": "1", "b": ["x", "y"]}


def test_only_cr_and_lf_end_a_line(read):
    assert read("a: x\u2028y\nb: 'x\x85y'\nc:\n- \u3000") == {"a": "x\u2028y", "b": "x\x85y", "c": ["\u3000"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a: 1\r\n# caf\xe9\r\n", ":2: byte 0xe9 is not valid UTF-8"),
        ("a: 1\n".encode("utf-16-le"), r":1: the control character U\+0000 .* UTF-8"),
        ("a:\n\xa0\xa0b: 1", r":2: this line has U\+00A0 for a space"),
        ("a: 1\nb:\xa02\nc: 3", r":2: this line has U\+00A0 for a space"),
        ("a:\n  \tb: 1", ":2: .*indent with spaces"),
        ("a: 1\n---\nb: 2", ":3: a second YAML document"),
        ('a: "C:\\data\\x"', ":1: .*backslashes in single"),
    ],
)
def test_a_fault_is_named_with_its_line(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


@pytest.mark.parametrize("pattern", ["{} [v2]/{}.src", "{} [v2]/{}*.src", "{} [v2]"])
@pytest.mark.parametrize(("typed", "stored"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_accents_spaces_and_brackets_in_paths(project, typed, stored, pattern):
    folder = project.folder / normalize(stored, "données [v2]")
    text = write_lines(folder / normalize(stored, "été.src"), ["a"])
    write_lines(folder / "desktop.ini", ["[.ShellClassInfo]"])
    write_lines(project.folder / normalize(stored, "données v/été.src"), ["what the glob would match"])
    vocabulary = write_lines(project.folder / normalize(stored, "clés"), ["a"])
    write_lines(project.folder / normalize(stored, "modèle.yaml"), ["seed: 3"])
    overrides = (
        f"data.main.path_src={pattern.format('données', 'été')}",
        "src_vocab=clés",
        "extends=modèle.yaml",
    )
    recipe = project.recipe(*(normalize(typed, each) for each in overrides))
    assert [each.samefile(text) for each in files_named(recipe.data["main"].path_src)] == [True]
    assert Path(recipe.src_vocab).samefile(vocabulary)
    assert recipe.seed == 3


@pytest.mark.parametrize(
    ("path", "message"),
    [("data\\a.en", "write / between"), ("x" * 300 + "/a", "too long"), ("https://host/a", "only hf://")],
)
def test_a_path_that_cannot_be_is_explained(project, path, message):
    with pytest.raises(UserError, match=message):
        project.recipe(f"data.main.path_src={path}")


def test_a_quoted_empty_override_is_text_and_a_bare_one_unsets():
    assert [read_override(each).values["a"] for each in ("a=''", "a=")] == ["", None]
