"""The program of a rank that `trainkit train` starts, and the files that it shares with its agent."""

import logging
import os
import signal
import socket
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from trainkit.config.launcher import RankEnv
from trainkit.config.recipe import Recipe
from trainkit.console import StandardError, files_only, quiet
from trainkit.errors import Interrupted
from trainkit.parallel.group.failure import Failure, die_with
from trainkit.storage import replacing
from trainkit.training.rank import TrainResult, train_rank

Outcome = TrainResult | Failure


@dataclass(frozen=True)
class WorkerArgs:
    """A rank's arguments. `recipe` holds the keys that were set. `silence` and `job` are `JoinOptions`."""

    recipe: dict[str, Any]
    place: RankEnv
    silence: float
    job: str | None
    log_level: int


@dataclass(frozen=True)
class Mailbox:
    """A folder for one rank, with its arguments, its heartbeat and its outcome."""

    folder: Path

    @property
    def heartbeat(self) -> Path:
        return self.folder / "heartbeat"

    def write_args(self, args: WorkerArgs) -> None:
        self.folder.mkdir()
        (self.folder / "args").write_bytes(TypeAdapter(WorkerArgs).dump_json(args))

    def read_args(self) -> WorkerArgs:
        return TypeAdapter(WorkerArgs).validate_json((self.folder / "args").read_bytes())

    def report(self, outcome: Outcome) -> None:
        with replacing(self.folder / "outcome", durable=False) as draft:
            draft.write_bytes(TypeAdapter(Outcome).dump_json(outcome))

    def outcome(self) -> Outcome | None:
        path = self.folder / "outcome"
        return TypeAdapter(Outcome).validate_json(path.read_bytes()) if path.exists() else None


def main(mailbox: Mailbox, launcher_pid: int) -> None:
    die_with(launcher_pid, mailbox.heartbeat)
    args = mailbox.read_args()
    logging.getLogger("trainkit").setLevel(args.log_level)
    logging.getLogger("trainkit").addHandler(StandardError(args.log_level))
    try:
        with quiet() if args.place.rank else nullcontext():
            outcome: Outcome = _train(args, mailbox)
    except BaseException as error:
        outcome = Failure.of(error, args.place.rank, socket.gethostname())
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    mailbox.report(outcome)
    # After a failure, the usual shutdown could hang on a collective that is half done.
    os._exit(outcome.status if isinstance(outcome, Failure) else 0)


def _train(args: WorkerArgs, mailbox: Mailbox) -> Outcome:
    from trainkit.parallel.group.init import JoinOptions, distributed_job

    def announce(failure: Failure) -> None:
        files_only.error("%s", failure.message)
        mailbox.report(failure)

    def interrupt(number: int, _frame: object) -> None:
        raise Interrupted(number)

    recipe = Recipe.model_validate(args.recipe)
    with distributed_job(args.place, recipe.training, JoinOptions(args.silence, announce, args.job)) as world:
        # Until now the signal simply killed this rank. From here on the others must be told.
        signal.signal(signal.SIGTERM, interrupt)
        return train_rank(recipe, world)


if __name__ == "__main__":
    main(Mailbox(Path(sys.argv[1])), int(sys.argv[2]))
