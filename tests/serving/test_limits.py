"""Who may use the server, what it refuses, and how it ends."""

import json
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import psutil
import pytest

import trainkit
from tests.serving.support import HELLO, Server
from trainkit.errors import UserError

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
LONG = {"prompt": "a secret prompt", "min_tokens": 200, "max_tokens": 200}
MALFORMED = [
    b"",
    b"{",
    b"[1]",
    b"\xff\xfe\xfd",
    b"[" * 50_000,
    b'{"prompt": "\\ud800"}',
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": [99999999999999999999]}',
    b'{"prompt": []}',
    b'{"prompt": "a", "n": true}',
    b'{"prompt": "a", "stop": ""}',
    b'{"prompt": "a", "max_tokens": 0}',
    b'{"prompt": ["a", "b"], "n": 256}',
]


def test_a_bad_body_gets_openais_error(server):
    for body in MALFORMED:
        status, reply = server.ask(COMPLETIONS, body)
        assert (status, reply["error"]["type"]) == (400, "invalid_request_error"), body[:40]
    assert server.ask("/v2/nothing")[0] == 404 and server.ask(CHAT)[0] == 405
    assert server.ask(CHAT, {"messages": [*HELLO, {"role": "assistant", "content": "so"}]})[0] == 400


def test_a_large_body_is_refused_before_it_is_read(server):
    assert server.ask(COMPLETIONS, b"", **{"Content-Length": str(2**30)})[0] == 413
    assert server.ask(COMPLETIONS, iter([b" " * 2**16] * 17))[0] == 413


@pytest.mark.parametrize(
    "header", [{"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}, {"Host": "rebound.test"}]
)
def test_a_web_page_cannot_use_it(server, header):
    assert (
        server.ask(COMPLETIONS, {"prompt": "a"}, **header)[0] == server.ask("/v1/models", **header)[0] == 403
    )


def test_another_address_needs_a_key_and_a_taken_port_is_named(server, published):
    for options, message in (
        ({"host": "0.0.0.0"}, "other machines could use the model; set TRAINKIT_API_KEY"),
        ({"host": "0.0.0.0", "api_key": ""}, "printable ASCII"),
        ({"port": server.port}, "already in use; choose another"),
        ({"port": 0, "adapters": {"a": published}}, "adapter"),
    ):
        with pytest.raises(UserError, match=message):
            trainkit.serve(published, **options)


@pytest.mark.slow
def test_the_key_the_queue_clients_that_leave_and_sigterm(published):
    options, key = ("--max-requests=2", "--max-num-seqs=1"), {"Authorization": "Bearer k"}
    with Server(published, *options, key="k") as server:
        assert [server.ask("/v1/models", **each)[0] for each in ({}, {"Authorization": "Bearer é"}, key)] == [
            401,
            401,
            200,
        ]
        held = [server.start(COMPLETIONS, LONG | {"stream": each, "n": 200}, **key) for each in (True, False)]
        while server.ask("/health")[1]["waiting"] <= 200:
            pass
        assert server.ask(COMPLETIONS, {"prompt": "a"}, **key)[0] == 429
        for connection in held:
            connection.close()
        server.wait_for(running=0, waiting=0)
        last = server.start(COMPLETIONS, LONG | {"n": 5}, **key)
        server.wait_for(running=1)
        server.process.terminate()
        assert json.load(last.getresponse())["usage"]["completion_tokens"] == 1000
        log = server.log + server.process.stderr.read()
        assert (
            server.process.wait() == 128 + signal.SIGTERM and "secret" not in log and "Traceback" not in log
        )


@pytest.mark.slow
def test_a_second_signal_ends_the_running_requests(published):
    with Server(published, "--max-num-seqs=1") as server:
        held = server.start(COMPLETIONS, LONG | {"stream": True, "n": 200})
        server.wait_for(running=1)
        server.process.send_signal(signal.SIGINT)
        assert "Stopping once" in server.process.stderr.readline()
        server.process.send_signal(signal.SIGINT)
        assert server.process.stderr.read() == "trainkit: stopped by SIGINT\n"
        assert server.process.wait() == 128 + signal.SIGINT
        held.close()


def _mixed_request(server, number):
    """Returns its kind, having checked its answer."""
    random = Random(number)
    kind = random.choice(
        ["chat", "chat", "stream", "echo", "malformed", "oversized", "too long", "abandoned"]
    )
    sampling = {"max_tokens": random.randint(1, 6), "temperature": random.random() * random.randint(0, 1)}
    chat = {"messages": [{"role": "user", "content": f"{number} " * random.randint(1, 9)}], **sampling}
    if kind == "chat":
        assert server.ask(CHAT, chat | {"n": 2, "stop": str(number)})[1]["choices"][1]["finish_reason"]
    elif kind == "stream":
        assert server.start(CHAT, chat | {"stream": True}).getresponse().read().endswith(b"data: [DONE]\n\n")
    elif kind == "echo":
        assert (
            server.ask(COMPLETIONS, {"prompt": str(number), "echo": True, "logprobs": 2, **sampling})[0]
            == 200
        )
    elif kind == "malformed":
        assert server.ask(COMPLETIONS, random.choice(MALFORMED))[0] == 400
    elif kind == "oversized":
        assert server.ask(COMPLETIONS, b" " * (2**20 + 1))[0] == 413
    elif kind == "too long":
        assert server.ask(COMPLETIONS, {"prompt": "word " * 400})[0] == 400
    else:
        connection = server.start(
            CHAT, chat | {"max_tokens": 100, "min_tokens": 100, "stream": number % 2 == 0}
        )
        if number % 4 == 0:
            connection.getresponse().close()
        connection.close()
    return kind


@pytest.mark.slow
def test_after_5000_mixed_requests_each_has_had_its_answer_and_memory_is_flat(published):
    with Server(published, "--max-model-len=200") as server, ThreadPoolExecutor(16) as clients:
        kinds, memory, process = Counter(), [], psutil.Process(server.process.pid)
        for first in range(0, 5000, 1000):
            kinds.update(clients.map(_mixed_request, [server] * 1000, range(first, first + 1000)))
            server.wait_for(running=0, waiting=0)
            memory.append(process.memory_info().rss / 2**20)
        assert kinds.total() == 5000 and len(kinds) == 7
        assert memory[-1] - memory[1] < 10, memory
        server.process.terminate()
        assert "Traceback" not in server.process.stderr.read()
