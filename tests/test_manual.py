"""The manual's links lead somewhere, and its commands and examples run."""

import gzip
import json
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import trainkit
from scripts.public_list import listed
from tests.support import sentence_pairs, write_lines

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("recipes/*/*.md")])
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
NOT_RUN = "# not run"


def blocks(page, *languages):
    found = FENCE.findall((ROOT / page).read_text("utf-8"))
    return [(language, text) for language, text in found if language in languages]


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_each_link_and_anchor_leads_somewhere():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert broken == []


def test_the_readme_leads_to_each_page_and_nothing_installs_by_bare_name():
    readme = prose(ROOT / "README.md")
    paths = (str(page.relative_to(ROOT)) for page in PAGES if page != ROOT / "README.md")
    assert [path for path in paths if f"]({path}" not in readme] == []
    bare = re.compile(r"""pip install ["']?trainkit(?!(\[[\w,]*\])? @)""")
    assert [page.name for page in PAGES if bare.search(page.read_text("utf-8"))] == []


def asked_for(line):
    """The command, flags and keys of a line that calls trainkit, as tests/public.txt spells them."""
    words = shlex.split(line, comments=True)
    command, *arguments = words[words.index("trainkit") + 1 :]
    yield f"command trainkit {command.rstrip(';')}"
    for word in arguments:
        if re.fullmatch(r"--?[a-z][a-z-]*", word):
            yield f"command trainkit {command} {word}"
        elif command in ("train", "check", "preview") and "=" in word:
            yield f"recipe {word.partition('=')[0]}"


def test_each_command_flag_and_key_in_the_manual_exists():
    lines = (line for page in PAGES for _, text in blocks(page, "sh", "bash") for line in text.splitlines())
    asked = {
        each for line in lines if re.search(r"^[^#]*\btrainkit [a-z-]", line) for each in asked_for(line)
    }
    assert len(asked) > 50 and asked - listed() == set()


def test_the_readmes_recipe_is_valid(project, caplog):
    [(_, recipe)] = blocks("README.md", "yaml")
    for name in re.findall(r"path_\w+: ([\w.]+)", recipe):
        write_lines(project.folder / name, project.lines("train.src"))
    project.recipe_file.write_text(recipe)
    assert trainkit.check(project.recipe_file)["parameters"] > 10**6
    assert [record.getMessage() for record in caplog.records if record.levelname == "WARNING"] == []


def test_the_python_examples_run(project):
    names = {}
    for _, text in blocks("docs/python.md", "python"):
        exec(re.sub(r"train_steps=\d+", "train_steps=3", text), names)
    assert project.steps() == project.steps("by-hand") == [3]
    project.assert_same_run("run", "by-hand")
    assert names["own"].tokens == len(names["example"]["target_ids"])
    assert [f"{each['direction'][0]}{each['micro_batch']}" for each in names["first_rank"][:3]] == [
        "f0",
        "f1",
        "b0",
    ]


def walk_through(page, folder, divisor):
    """Runs a page as one script, with each number of steps divided. A YAML block names its file first."""
    script = ["set -euo pipefail", "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for language, text in blocks(f"docs/{page}.md", "sh", "yaml", "python"):
        text = re.sub(r"(_steps[:=] ?)(\d+)", lambda at: f"{at[1]}{max(1, int(at[2]) // divisor)}", text)
        text = re.sub(r"(--port |localhost:)8000", rf"\g<1>{port}", text)
        if language == "sh":
            script += [line for line in text.splitlines() if NOT_RUN not in line]
        else:
            reader = "python -" if language == "python" else f"cat > {text.split()[1]}"
            script.append(f"{reader} <<'END'\n{text}END")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment.pop("TRAINKIT_DATA", None)
    command = ["bash", "-xc", "\n".join(script)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def last_valid_row(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["event"] == "valid"][-1]


@pytest.mark.slow
def test_translating_from_scratch(tmp_path):
    folder, pairs = tmp_path / "multi30k", sentence_pairs(40, seed=1)
    (data := folder / "data" / "multi30k").mkdir(parents=True)  # fetch.py keeps the files that it finds.
    for part in ("train", "val", "test_2016_flickr"):
        for side, language in enumerate(("en", "de")):
            text = "".join(f"{pair[side]}\n" for pair in pairs[: None if part == "train" else 4])
            (data / f"{part}.{language}.gz").write_bytes(gzip.compress(text.encode()))
    shown = walk_through("walk-translate", tmp_path, 500)
    assert last_valid_row(folder / "run")["step"] == 4 and "bleu" in shown
    assert len((folder / "test.out").read_text().splitlines()) == 4
    assert (folder / "report.html").exists() and (folder / "served" / "model.bin").exists()


@pytest.mark.slow
def test_adapting_back_translating_distilling_and_adding_a_language(tmp_path):
    for stem, count in {"train": 40, "val": 2, "shop": 9, "shop-val": 3, "mono": 5}.items():
        english, german = zip(*sentence_pairs(count, seed=count), strict=True)
        for language, lines in {"en": english, "de": german, "fr": map(str.upper, german)}.items():
            if stem != "mono" or language == "de":
                write_lines(tmp_path / f"{stem}.{language}", lines)
    shown = walk_through("walk-better-translation", tmp_path, 100)
    steps = {run: last_valid_row(tmp_path / run)["step"] for run in ("shop", "augmented", "student", "both")}
    assert steps == {"shop": 2, "augmented": 30, "student": 15, "both": 30} and "after.de" in shown
    lines = {
        name: (tmp_path / name).read_text("utf-8").splitlines() for name in ("mono.en", "taught.de", "out.fr")
    }
    assert list(map(len, lines.values())) == [5, 40, 2]
    assert (tmp_path / "small" / "example.py").exists() and (tmp_path / "published" / "config.json").exists()


@pytest.mark.slow
def test_fine_tuning_merging_quantizing_and_serving(tmp_path):
    from tests.tuning import write_published, write_rows

    folder = tmp_path / "gsm8k"
    # A folder comes before the hub's model of that name.
    write_published(folder / "HuggingFaceTB" / "SmolLM2-135M-Instruct", max_position_embeddings=1024)
    for part, count in (("train", 120), ("test", 6)):
        rows = ({"question": ask, "answer": f"{say} #### 4"} for ask, say in sentence_pairs(count, count))
        write_rows(folder / "data" / "gsm8k" / f"{part}.jsonl", rows)
    shown = walk_through("walk-fine-tune", tmp_path, 15)
    assert last_valid_row(folder / "runs" / "one")["nll"] != last_valid_row(folder / "runs" / "two")["nll"]
    assert "quantization_config" in (folder / "small" / "config.json").read_text() and "Divergence" in shown
    assert (
        '"object":"chat.completion"' in shown and (folder / "runs" / "preferred" / "metrics.jsonl").exists()
    )
    assert (folder / "model.gguf").read_bytes().startswith(b"GGUF")


@pytest.mark.slow
def test_scaling_out(tmp_path):
    walk_through("walk-scale-out", tmp_path, 50)
    scaled, alone = (last_valid_row(tmp_path / "demo" / run) for run in ("scaled", "alone"))
    assert scaled["step"] == alone["step"] == 8 and scaled["nll"] == pytest.approx(alone["nll"], abs=1e-4)
