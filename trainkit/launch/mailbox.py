"""What a launcher and one of its ranks tell each other, through files in a folder of that rank's own."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from trainkit.config.launcher import RankEnv
from trainkit.parallel.group.failure import Failure
from trainkit.storage import replacing
from trainkit.training.rank import TrainResult

Outcome = TrainResult | Failure


class JobOver(Exception):
    """Leaves the agent's loop. The ranks have agreed on their end, so its closing barrier is not needed."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


@dataclass(frozen=True)
class WorkerArgs:
    """`recipe` holds the keys that were set. See `parallel.joining.Terms` for `silence` and `job`."""

    recipe: dict[str, Any]
    place: RankEnv
    silence: float
    job: str | None
    log_level: int


@dataclass(frozen=True)
class Mailbox:
    folder: Path

    @property
    def pulse(self) -> Path:
        return self.folder / "pulse"

    def give(self, orders: WorkerArgs) -> None:
        self.folder.mkdir()
        (self.folder / "orders").write_bytes(TypeAdapter(WorkerArgs).dump_json(orders))

    def orders(self) -> WorkerArgs:
        return TypeAdapter(WorkerArgs).validate_json((self.folder / "orders").read_bytes())

    def report(self, outcome: Outcome) -> None:
        with replacing(self.folder / "outcome", durable=False) as draft:
            draft.write_bytes(TypeAdapter(Outcome).dump_json(outcome))

    def outcome(self) -> Outcome | None:
        path = self.folder / "outcome"
        return TypeAdapter(Outcome).validate_json(path.read_bytes()) if path.exists() else None
