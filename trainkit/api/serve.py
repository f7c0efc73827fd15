"""`trainkit.serve`: an HTTP server for a stored model and its adapters."""

from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from os import PathLike, fspath
from typing import TYPE_CHECKING

from trainkit.api.models import decoding_config, load_model, warn_of_lacking
from trainkit.errors import UserError
from trainkit.formats.opening import StoredModel, open_model
from trainkit.resources import keep_freed_blocks

if TYPE_CHECKING:
    from trainkit.serving.served import ServedModel


def serve(
    model: str | PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    adapters: Mapping[str, str | PathLike[str]] | None = None,
    served_model_name: str | None = None,
    max_model_len: int | None = None,
    max_num_seqs: int = 64,
    max_requests: int = 256,
    base: str | PathLike[str] | None = None,
    backend: str = "auto",
    device: str = "auto",
    compute_dtype: str = "auto",
) -> None:
    """Serves OpenAI's API, or `/translate`, until a signal stops it. Port 0 finds a free one.

    `adapters` are served under their names, on the model's weights. Any `host` but loopback needs an
    `api_key`. `max_num_seqs` outputs are written at once, and `max_requests` may run or wait.
    """
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise UserError("serving needs trainkit's `serve` extra (`pip install fastapi uvicorn`)")
    sizes = {"max-model-len": max_model_len, "max-num-seqs": max_num_seqs, "max-requests": max_requests}
    if wrong := [flag for flag, value in sizes.items() if value is not None and value < 1]:
        raise UserError(f"--{wrong[0]} must be at least 1")
    from trainkit.serving.server import listen, run_server

    with listen(host, port, api_key) as listener:
        first = open_model(model, base, backend).generative("write text")
        stored = {served_model_name or fspath(model): first}
        for name, path in (adapters or {}).items():
            if name in stored:
                raise UserError(f"`{name}` is the model's own name; give the adapter another")
            stored[name] = _adapter_of(first, path, backend)
        stored = {name: _with_context(each, max_model_len) for name, each in stored.items()}
        keep_freed_blocks()
        run_server(
            listener, lambda: _load(stored, device, compute_dtype), api_key, max_num_seqs, max_requests
        )


def _adapter_of(model: StoredModel, path: str | PathLike[str], backend: str) -> StoredModel:
    base = model.base() if model.description.adapter else model
    adapter = open_model(path, base.name, backend).generative("write text")
    if adapter.description.adapter is None:
        raise UserError(f"{fspath(path)} is a full model, not an adapter; serve it by itself")
    return adapter


def _with_context(stored: StoredModel, tokens: int | None) -> StoredModel:
    description = stored.description
    if tokens and tokens > (positions := description.architecture.n_positions or tokens):
        raise UserError(f"--max-model-len is {tokens}, but {stored.name} has {positions} positions")
    return replace(stored, description=replace(description, context_length=tokens)) if tokens else stored


def _load(stored: Mapping[str, StoredModel], device: str, compute_dtype: str) -> dict[str, "ServedModel"]:
    from trainkit.adapters.packing import SharedWeights
    from trainkit.serving.served import ServedModel

    shared, served = SharedWeights() if len(stored) > 1 else None, {}
    for name, each in stored.items():
        warn_of_lacking(each, name)
        model = load_model(each, device, compute_dtype, shared)
        served[name] = ServedModel(name, model, each.description, decoding_config)
    return served
