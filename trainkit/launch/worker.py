"""The program of a rank that `trainkit train` starts. It is given its mailbox and its launcher's pid."""

import logging
import os
import signal
import socket
import sys
from contextlib import nullcontext
from pathlib import Path

from trainkit.config.recipe import Recipe
from trainkit.console import StandardError, files_only, quiet
from trainkit.errors import Interrupted
from trainkit.launch.mailbox import Mailbox, Outcome, WorkerArgs
from trainkit.parallel.group.failure import Failure, die_with
from trainkit.training.rank import train_rank


def main(mailbox: Mailbox, launcher_pid: int) -> None:
    die_with(launcher_pid, mailbox.pulse)
    orders = mailbox.orders()
    logging.getLogger("trainkit").setLevel(orders.log_level)
    logging.getLogger("trainkit").addHandler(StandardError(orders.log_level))
    try:
        with quiet() if orders.place.rank else nullcontext():
            outcome: Outcome = _train(orders, mailbox)
    except BaseException as error:
        outcome = Failure.of(error, orders.place.rank, socket.gethostname())
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    mailbox.report(outcome)
    # After a failure, the usual shutdown could wait for good on a collective that is half done.
    os._exit(outcome.status if isinstance(outcome, Failure) else 0)


def _train(orders: WorkerArgs, mailbox: Mailbox) -> Outcome:
    from trainkit.parallel.group.init import JoinOptions, distributed_job

    def announce(failure: Failure) -> None:
        files_only.error("%s", failure.message)
        mailbox.report(failure)

    def interrupt(number: int, _frame: object) -> None:
        raise Interrupted(number)

    recipe = Recipe.model_validate(orders.recipe)
    with distributed_job(
        orders.place, recipe.training, JoinOptions(orders.silence, announce, orders.job)
    ) as world:
        # Until now the signal simply killed this rank. From here on the others must be told.
        signal.signal(signal.SIGTERM, interrupt)
        return train_rank(recipe, world)


if __name__ == "__main__":
    main(Mailbox(Path(sys.argv[1])), int(sys.argv[2]))
