"""Runs a function on real gloo ranks. They are forked from a server that has torch loaded, which is quick."""

import contextlib
import itertools
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import traceback
from pathlib import Path

import trainkit

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "torch._dynamo",
        "sacrebleu",
        "trainkit.api.multi_node",
        "trainkit.parallel.data.fsdp",
        "trainkit.parallel.parallelize",
        "trainkit.training.build",
    ]
)

# Below the range that the kernel hands out, where any connection may take a port before its test listens.
# Each pytest worker has a hundred of its own.
_PORTS = itertools.cycle(range(_first := 10_000 + os.getpid() % 190 * 100, _first + 100))


def free_port():
    for port in itertools.islice(_PORTS, 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no free port")


def start_ranks(size, function, *arguments, absent=()):
    """Returns each rank's process, and the pipe on which it answers with its result or its error."""
    started, port = [], free_port()
    for rank in (each for each in range(size) if each not in absent):
        variables = {
            "RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_RANK": rank,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
        }
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        receiver, sender = _CONTEXT.Pipe(duplex=False)
        process = _CONTEXT.Process(
            target=_as_rank, args=(environment, Path.cwd(), function, arguments, sender), daemon=True
        )
        process.start()
        sender.close()
        started.append((process, receiver))
    return started


def _as_rank(environment, folder, function, arguments, sender):
    os.environ.update(environment)
    os.chdir(folder)
    logging.getLogger("trainkit").addHandler(logging.NullHandler())
    try:
        answer = function(*arguments)
    except BaseException as error:
        error.add_note(traceback.format_exc())
        answer = error
    sender.send_bytes(pickle.dumps(answer))
    if not isinstance(answer, BaseException):
        signal.pause()  # Leaving would look like a death to ranks that have yet to answer.


def answers_of(started, timeout=240):
    """A rank that was ended for another's failure answers with its exit status, as a SystemExit."""
    answers = []
    try:
        for process, receiver in started:
            assert receiver.poll(timeout), "a rank hangs"
            try:
                answers.append(pickle.loads(receiver.recv_bytes()))
            except EOFError:
                process.join()
                answers.append(SystemExit(process.exitcode))
    finally:
        for process, _ in started:
            process.kill()
            process.join()
    return answers


def on_ranks(size, function, *arguments):
    """Each rank's result. Raises the error of the rank that failed first."""
    answers = answers_of(start_ranks(size, function, *arguments))
    for answer in answers:
        if isinstance(answer, Exception):
            raise answer
    assert not any(isinstance(each, BaseException) for each in answers), answers
    return answers


def train_on(size, project, *overrides, run="run"):
    return on_ranks(
        size, trainkit.train, project.recipe_file, [*overrides, f"training.model_path={project.folder / run}"]
    )[0]
