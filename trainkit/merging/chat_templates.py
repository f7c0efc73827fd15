"""Chooses the output's chat template."""

from collections import Counter
from collections.abc import Sequence
from datetime import date

from trainkit.config.merge_file import MergeRequest
from trainkit.errors import UserError
from trainkit.merging.source import Source
from trainkit.text.named_templates import NAMED_TEMPLATES
from trainkit.text.templates import ChatTemplate


def chosen_template(request: MergeRequest, donor: Source, merged: Sequence[Source]) -> str | None:
    """With no choice, it is that of the tokenizer's donor or, if that has none, the commonest."""
    choice, path = request.recipe.chat_template, ("chat_template",)
    counts = Counter(filter(None, (each.language.chat_template for each in merged)))
    commonest = max(counts, key=counts.__getitem__, default=None)
    if choice is None:
        return donor.language.chat_template or (commonest if donor.language.can_chat else None)
    if not donor.language.can_chat:
        raise request.fault(path, "a chat template needs a language model with a Hugging Face tokenizer")
    if choice == "auto":
        return commonest
    if choice not in NAMED_TEMPLATES and "{" not in choice:
        choices = ", ".join(["auto", *NAMED_TEMPLATES])
        raise request.fault(path, f"`{choice[:60]}` is neither Jinja text nor one of {choices}")
    try:
        ChatTemplate(text := NAMED_TEMPLATES.get(choice, choice), {}, date.today())
    except UserError as error:
        raise request.fault(path, str(error)) from error
    return text
