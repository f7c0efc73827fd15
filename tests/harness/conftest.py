import pytest

from tests.tuning import write_published


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Local tasks. The harness's own thousands are left unread, as indexing them takes seconds."""
    import datasets
    from lm_eval.tasks import TaskManager

    from tests.harness.tasks import write_tasks

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(
        "trainkit.harness.loading.TaskManager",
        lambda include_path, **_: TaskManager(include_path=include_path, include_defaults=False),
    )
    return write_tasks(tmp_path / "tasks")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, private_cache):
    path = tmp_path_factory.mktemp("tiny")
    write_published(path, max_position_embeddings=96)
    return path
