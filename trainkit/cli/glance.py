"""Opens a model to check a command's options against it, before the command opens it for its work."""

import logging

from trainkit.formats.opening import StoredModel, open_model


def open_quietly(model: str, base: str | None) -> StoredModel:
    """Quietly, as the second opening says all that there is to say."""
    logging.disable(logging.WARNING)
    try:
        return open_model(model, base)
    finally:
        logging.disable(logging.NOTSET)
