"""trainkit as a stranger installs it."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

import trainkit
from tests.support import write_lines
from tests.tuning import write_published
from trainkit.data.transforms import phrases
from trainkit.errors import UserError
from trainkit.tokenization import onmt

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = {name: own for name, own in PROJECT["optional-dependencies"].items() if name not in ("all", "dev")}


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def exporting(format):
    def export(project):
        write_published(project.folder / "base")
        trainkit.export("base", "out", format=format)

    return export


def previewing(*keys):
    return lambda project: trainkit.preview(project.recipe_file, keys)


def reading_parquet(project):
    write_lines(project.folder / "rows.parquet", ["PAR1"])
    trainkit.preview(project.recipe_file, ["data=", "data={main: {path: rows.parquet}}"])


def annotating(name, options):
    def preview(project):
        write_lines(project.folder / "pairs.tsv", ["small dog\tHündchen"])
        phrases.lemmatizer.cache_clear()
        trainkit.preview(
            project.recipe_file, [f"transforms=[{name}]", f"transforms_configs.{name}={options}"]
        )

    return preview


def filtering(project):
    from trainkit.filtering.languages import identifier

    identifier.cache_clear()
    trainkit.filter(project.recipe_file, "clean")


USES = {
    "ctranslate2": exporting("ctranslate2"),
    "fuzzy": annotating("fuzzymatch", "{tm_path: pairs.tsv}"),
    "gguf": exporting("gguf"),
    "lemmas": annotating("terminology", "{termbase_path: pairs.tsv, src_spacy_language_model: en}"),
    "moses": previewing("transforms=[normalize]"),
    "onmt": previewing("transforms=[onmt_tokenize]"),
    "parquet": reading_parquet,
    "report": lambda project: trainkit.report(project.run),
    "tensorboard": lambda project: project.train("tensorboard=true"),
    "filter": filtering,
    "serve": lambda project: trainkit.serve(project.run),
    "tasks": lambda project: trainkit.evaluate_tasks(project.run, ["gsm8k"]),
    "webgpu": lambda project: project.train("training.device=webgpu"),
    **{
        name: lambda project, name=name: project.train(f"report_to={name}")
        for name in ("mlflow", "trackio", "wandb")
    },
}


def test_all_holds_every_extra_but_the_one_that_changes_the_device():
    assert PROJECT["optional-dependencies"]["all"] == [
        f"trainkit[{','.join(sorted(set(EXTRAS) - {'webgpu'}))}]"
    ]


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_missing_extra_is_answered_with_its_install_command(project, monkeypatch, extra):
    """The command names the library: on PyPI, `trainkit` is someone else's."""
    libraries = [re.match(r"[\w-]+", each)[0] for each in EXTRAS[extra]]
    library = libraries[0].removesuffix("-skinny").replace("-", "_")
    for module in [library, *(name for name in sys.modules if name.startswith(f"{library}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    onmt._library_tokenizer.cache_clear()
    with pytest.raises(UserError, match=rf"`{extra}` extra \(`pip install {' '.join(libraries)}`\)"):
        USES[extra](project)


def test_version_and_completion():
    command = sys.executable, "-m", "trainkit"
    assert output_of(*command, "--version") == f"trainkit {PROJECT['version']}\n"
    asking = {"_TRAINKIT_COMPLETE": "complete_bash", "COMP_WORDS": "trainkit report --fo", "COMP_CWORD": "2"}
    assert output_of(*command, env=os.environ | asking).split() == ["--force"]


def committed_copy(folder):
    """A repository of the working tree as it is now, less what git ignores."""
    listed = output_of("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for arguments in (["init"], ["add", "."], ["commit", "-m", "test"]):
        output_of(*git, *arguments, cwd=folder)
    return folder


def borrowing_environment(folder):
    """It finds this environment's libraries, but not its editable trainkit, as .pth files do not nest."""
    venv.create(folder)
    own = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    write_lines(own / "borrowed.pth", [sysconfig.get_path("purelib")])
    return own


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_trains_merges_quantizes_and_reports(tmp_path, monkeypatch, origin):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    source, site = committed_copy(tmp_path / "source"), borrowing_environment(tmp_path / "venv")
    python, command = tmp_path / "venv" / "bin" / "python", tmp_path / "venv" / "bin" / "trainkit"
    wanted = f"git+{source.as_uri()}"
    if origin == "wheel":  # By way of the source distribution, as a release is built.
        output_of(python, "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path, cwd=source)
        (sdist,) = tmp_path.glob("*.tar.gz")
        output_of(python, "-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation", sdist)
        (wanted,) = tmp_path.glob("*.whl")
    offline = "--no-deps", "--no-index", "--no-build-isolation"
    output_of(python, "-m", "pip", "install", *offline, "--ignore-installed", wanted)
    shipped = {
        path.relative_to(source) for name in ("configs", "recipes") for path in (source / name).rglob("*.*")
    }
    shutil.rmtree(source)

    package = site / "trainkit"
    assert output_of(python, "-c", "import trainkit; print(*trainkit.__path__)").strip() == str(package)
    assert shipped and [name for name in shipped if not (package / "shipped" / name).is_file()] == []
    assert (package / "py.typed").exists() and any(site.glob("trainkit-*.dist-info/licenses/LICENSE"))

    output_of(command, "init", "quickstart", ".")
    write_lines(tmp_path / "mine.yaml", ["extends: [recipe.yaml, adamw-cosine]", "valid_metrics: []"])
    for run, rate in (("one", 0.001), ("other", 0.002)):
        keys = (
            f"training={{model_path: {run}, learning_rate: {rate}, train_steps: 2}}",
            "inference.max_length=3",
        )
        output_of(command, "train", "-c", "mine.yaml", *keys)
    output_of(command, "merge", "one", "other", "--method", "linear", "-o", "merged")
    quantized = output_of(
        command, "quantize", "merged", "--method", "rtn", "--group-size", 32, "-o", "small", "--json"
    )
    assert json.loads(quantized)["bytes_after"] < json.loads(quantized)["bytes_before"]
    assert len(output_of(command, "predict", "small", input="12\n345\n").splitlines()) == 2
    output_of(command, "report", "one", "other")
    assert "training.learning_rate" in (tmp_path / "report.html").read_text("utf-8")
