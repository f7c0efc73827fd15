import pytest

from tests.serving.support import Server
from tests.tuning import write_published


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A tiny chat model with a byte-level tokenizer, whose random outputs are full of broken characters."""
    write_published(folder := tmp_path_factory.mktemp("served") / "tiny", "llama", tokenizer="bytes")
    return folder


@pytest.fixture(scope="session")
def server(published):
    with Server(published, "--served-model-name=tiny", "--max-model-len=200") as running:
        yield running
