"""Lets a recipe's own key displace the key of a shipped fragment that would overrule it."""

from trainkit.config.document import Document
from trainkit.config.shipped import is_fragment

_RIVALS = {"train_steps": "epochs", "warmup_steps": "warmup_ratio"}


def drop_displaced_keys(document: Document) -> None:
    for own, rival in ((("training", one), ("training", other)) for one, other in _RIVALS.items()):
        # With `epochs`, a `train_steps` of 0 sets no limit.
        is_set = document.get(own) not in (None, "0" if own[-1] == "train_steps" else None)
        if (
            is_set
            and is_fragment(document.origin_of(rival).file)
            and not is_fragment(document.origin_of(own).file)
        ):
            document.remove(rival)
