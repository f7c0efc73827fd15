"""Uploads a finished export, with its model card."""

import json
import logging
import re
from pathlib import Path

from trainkit.exporting.model_card import CARD_FILE, model_card
from trainkit.exporting.provenance import Provenance, on_hub
from trainkit.exporting.redaction import check_nothing_private, redacted
from trainkit.formats.opening import StoredModel
from trainkit.hub.upload import Destination
from trainkit.runs.folder import ADAPTER_CONFIG_FILE
from trainkit.tokenization.hf_settings import json_bytes

logger = logging.getLogger(__name__)


def publish(
    model: StoredModel, origin: Provenance, export: Path, format: str, destination: Destination
) -> None:
    # The hub and llama.cpp find a GGUF file by its suffix, and the card has its name in a command.
    gguf_name = re.sub(r"[^\w.-]+", "-", export.name.removesuffix(".gguf")) + ".gguf"
    files: dict[str, Path | bytes] = {gguf_name: export}
    if export.is_dir():
        paths = sorted(each for each in export.rglob("*") if each.is_file())
        files = {each.relative_to(export).as_posix(): redacted(each) for each in paths}
    if format == "peft":
        files[ADAPTER_CONFIG_FILE] = _adapter_config(export, origin)
    files[CARD_FILE] = model_card(model, origin, destination.name, format, gguf_name).encode()
    local = {*origin.local_paths, str(model.folder), str(export.absolute())}
    check_nothing_private(files, local, destination.token)
    destination.upload(files)


def _adapter_config(export: Path, origin: Provenance) -> bytes:
    """The config with the base's name on the hub, or with none in place of a local folder."""
    if not (base := on_hub(origin.adapter_base)):
        logger.warning(
            "The adapter's base is a local folder, so the upload names none; say in its card which it is"
        )
    names = {"base_model_name_or_path": base and base.repository, "revision": base and base.commit}
    return json_bytes(json.loads((export / ADAPTER_CONFIG_FILE).read_bytes()) | names)
