import os
from functools import partial

import pytest
from hypothesis import settings

from tests.support import Project

# Tiny models gain nothing from threads, and bit-for-bit checks need one count in every process.
os.environ["OMP_NUM_THREADS"] = "1"
# No test reaches a model hub, unless it starts a process without this.
os.environ["HF_HUB_OFFLINE"] = "1"
# `auto` would take a developer's GPU. The tests of WebGPU run in a process that has this undone.
os.environ.setdefault("TRAINKIT_WEBGPU_ADAPTER", "none")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory with a tiny translation corpus, and a recipe for it."""
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


@pytest.fixture
def make_tuning(tmp_path, monkeypatch):
    """Fills the working directory with a tiny published model, conversations and a LoRA recipe."""
    from tests.tuning import Tuning

    monkeypatch.chdir(tmp_path)
    return partial(Tuning, tmp_path)


@pytest.fixture
def tuning(make_tuning):
    return make_tuning()


@pytest.fixture(scope="session")
def trained(tmp_path_factory, private_cache):
    """A project whose run has learnt its task fairly well. Tests must not change it."""
    project = Project(tmp_path_factory.mktemp("trained"))
    project.train(
        "training.train_steps=200",
        "training={learning_rate: 0.01, decay_method: linear, warmup_steps: 10, dropout: 0}",
        "training.batch_size=256",
        "training.context_length=24",
        "valid_metrics=[BLEU, chrF, TER]",
    )
    return project
