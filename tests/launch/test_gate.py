"""Who may reach an elastic job's store, and what is believed of it."""

import base64
import pickle
import socket
import stat
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
from torch import distributed
from torch.distributed.elastic.rendezvous import RendezvousStateError

from trainkit.config.sections.runtime import HardwareConfig
from trainkit.errors import RunError, UserError
from trainkit.launch import gate
from trainkit.launch.rendezvous import ElasticRendezvous, SignedBackend, serve_gated

SECRET = b"sixteen characters"


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.fixture
def address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(gate.SECRET_VARIABLE, SECRET.decode())
    return serve_gated(("127.0.0.1", 0), SECRET)


def rendezvous(address):
    return ElasticRendezvous(address, HardwareConfig(elastic={"endpoint": "{}:{}".format(*address)}))


def test_it_listens_on_the_named_address_alone(address):
    listening = (each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN")
    assert {each.ip for each in listening} == {"127.0.0.1"}


def test_a_node_with_another_secret_is_told_so(address, monkeypatch):
    monkeypatch.setenv(gate.SECRET_VARIABLE, "sixteen other ones")
    with pytest.raises(UserError, match="has a different secret"):
        rendezvous(address)


def test_a_client_with_no_secret_is_hung_up_on_even_if_it_echoes_the_gate(address):
    with socket.create_connection(address, timeout=60) as client, client.makefile("rb") as answers:
        for _ in ("the nonce", "the signature"):
            client.sendall(answers.read(32))
        assert answers.read() == b""


def test_what_a_user_of_a_node_stores_is_never_unpickled(address):
    node = rendezvous(address)
    store = distributed.TCPStore("127.0.0.1", node.tunnel_port, timeout=timedelta(seconds=60))
    for padding in (b"", bytes(gate.SIGNATURE_BYTES)):
        store.set(f"torch.rendezvous.{node.job}", base64.b64encode(padding + pickle.dumps(Trap())).decode())
        with pytest.raises(RunError, match="cannot be trusted"):
            node.next_rendezvous()
    assert not Path("unpickled").exists()


def test_signed_state_comes_back_only_under_its_own_secret():
    store = distributed.HashStore()
    ours, theirs = (SignedBackend(store, "job", each) for each in (SECRET, SECRET[::-1]))
    state, _, is_set = ours.set_state(b"first")
    assert (state, is_set, ours.get_state()[0]) == (b"first", True, b"first")
    assert ours.set_state(b"stale")[::2] == (b"first", False)
    with pytest.raises(RendezvousStateError):
        theirs.get_state()


def test_without_the_variable_the_secret_is_the_users_own(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv(gate.SECRET_VARIABLE, raising=False)
    assert gate.job_secret() == gate.job_secret() == gate.secret_file().read_bytes().strip()
    assert stat.S_IMODE(gate.secret_file().stat().st_mode) == 0o600
    monkeypatch.setenv(gate.SECRET_VARIABLE, "hunter2")
    with pytest.raises(UserError, match="could be guessed"):
        gate.job_secret()
