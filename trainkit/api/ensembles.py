"""Opens the other models of an ensemble, and checks that they can decode together."""

from collections.abc import Sequence
from os import PathLike

from trainkit.data.codec.base import TextCodec
from trainkit.errors import UserError
from trainkit.formats.opening import StoredModel, open_model


def open_ensemble(
    first: StoredModel, names: Sequence[str | PathLike[str]], backend: str, *, avg_raw_probs: bool
) -> list[StoredModel]:
    if isinstance(names, str | PathLike):
        raise UserError("`ensemble` is one model; pass a list of them")
    if avg_raw_probs and not names:
        raise UserError("avg_raw_probs has no effect on one model; name others with --ensemble")
    others = [open_model(each, None, backend).generative("write text") for each in names]
    ours = first.description.codec
    for name, theirs in zip(names, (each.description.codec for each in others), strict=True):
        if theirs.translates != ours.translates:
            raise UserError(f"of {first.name} and {name}, one translates and the other is a language model")
        if theirs.fingerprint != ours.fingerprint:
            hint = "train an ensemble's models with the same tokenizer and vocabulary files"
            raise UserError(f"{name} has another vocabulary than {first.name}; {hint}")
        if _reading(theirs) != _reading(ours):
            hint = "an ensemble's models all get the same tokens"
            raise UserError(f"{name} has other transforms, tags or chat template than {first.name}; {hint}")
    return others


def _reading(codec: TextCodec) -> list[object]:
    """What a model's input passes through, beside its tokenizer."""
    steps = [each for each in codec.transforms if each not in (codec.tokenizer_name, "docify")]
    template = codec.chat and codec.chat.tokenizer.chat_template
    return [template, *((each, codec.options.of(each, codec.keys).model_dump()) for each in steps)]
