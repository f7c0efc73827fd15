"""What a tracker is sent: the recipe without its secrets, and the numbers of `train` and `valid` rows."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

HIDDEN = "[hidden]"

_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|cookie|webhook"
    r"|(?:^|[_-])(?:(?:api|access|auth)?(?:key|token)|auth|authorization|headers|pwd|pass)$",
    re.IGNORECASE,
)
# These name tokens of the vocabulary, and the working directory.
_NOT_SECRET_NAME = re.compile(r"(?:^|_)(?:bos|eos|pad|unk|sep|mask|start)_token$|^PWD$")
_IN_TEXT = re.compile(
    r"(?<=://)[^/\s]+(?=@)"  # A URL's user and password.
    r"|\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|gh[pousr]_[A-Za-z0-9]{30,})"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
)
_URL_QUERY = re.compile(r"(https?://[^\s?]*\?)\S+")
# A shorter value, such as `true`, would match by chance.
_SHORTEST_SECRET = 8


class Point(NamedTuple):
    """One row's numbers, by their names in the tracker. A step has at most one point of each `section`."""

    step: int
    section: str
    values: dict[str, float]

    @property
    def key(self) -> str:
        return f"{self.step} {self.section}"


def point_of(row: Mapping[str, Any]) -> Point | None:
    """Names the numbers as TensorBoard's logs do. Other rows may hold the corpus's text, and are not sent."""
    event, corpus = row.get("event"), row.get("corpus", "valid")
    if event not in ("train", "valid"):
        return None
    section = event if corpus == "valid" else f"valid/{corpus}"
    values = {
        f"{section}/{key}": value
        for key, value in row.items()
        if key != "step" and isinstance(value, int | float) and math.isfinite(value)
    }
    return Point(row["step"], section, values)


def without_secrets(value: Any) -> Any:
    """Hides what has a secret's name or form, and the values of the environment's secret variables."""
    secrets = [
        each for name, each in os.environ.items() if _is_secret(name) and len(each) >= _SHORTEST_SECRET
    ]
    return _hiding(value, sorted(secrets, key=len, reverse=True))


def _hiding(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {
            key: HIDDEN if _is_secret(str(key)) and each else _hiding(each, secrets)
            for key, each in value.items()
        }
    if isinstance(value, list | tuple):
        return [_hiding(each, secrets) for each in value]
    if not isinstance(value, str):
        return value
    for secret in secrets:
        value = value.replace(secret, HIDDEN)
    return _URL_QUERY.sub(rf"\1{HIDDEN}", _IN_TEXT.sub(HIDDEN, value))


def _is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _NOT_SECRET_NAME.search(name)
