"""A task's text as token ids, and back, as the harness's `hf` back end would have them on an export."""

import logging
from collections.abc import Sequence
from functools import cached_property, lru_cache

from trainkit.errors import UserError
from trainkit.formats.hf.folder import hf_codec, with_system_prompt
from trainkit.formats.opening import StoredModel
from trainkit.tokenization.chat.templates import ChatTemplate, Message
from trainkit.tokenization.hf_settings import TOKENIZER_CONFIG_FILE, read_optional_json

logger = logging.getLogger(__name__)

# What the harness assumes of a model that states no context length.
_ASSUMED_CONTEXT = 2048
# transformers writes 1e30 for a tokenizer without a limit.
_NO_LIMIT = 10**18
_END_MARK = "TRAINKIT_END_OF_MESSAGE"


class TaskText:
    """`context_length` is the most tokens that the model reads. `prefix_id` stands for an empty context.

    With `needs_system_turn`, a chat template that has no such turn is an error.
    """

    def __init__(self, stored: StoredModel, *, needs_system_turn: bool = False) -> None:
        description = stored.description
        if description.codec.translates:
            hint = "score it on a file with --src and --tgt"
            raise UserError(f"{stored.name} is an encoder-decoder, and tasks need a language model; {hint}")
        try:
            self.codec = hf_codec(description)
        except UserError as error:
            fault = "tasks need a Hugging Face tokenizer, or sentencepiece at its defaults"
            raise UserError(f"{fault}, and {stored.name} has neither; score it with --src") from error
        self.tokenizer = tokenizer = self.codec.tokenizer
        self.prefix_id = tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id
        self.context_length = _context_length(stored)
        self._saved_system_prompt = description.inference.system_prompt
        self._needs_system_turn = needs_system_turn
        self._has_dropped_system_turn = False
        # The choices of a question come one after another, and each encodes the context again.
        self._encoded = lru_cache(maxsize=4)(tokenizer.encode)

    def encode(self, text: str, *, adds_special_tokens: bool) -> list[int]:
        before, after = self.tokenizer.frame(None) if adds_special_tokens else ([], [])
        return self.tokenizer.within([*before, *self._encoded(text), *after], self.codec.sizes[0])

    def begins_with(self, text: str, token: int | None) -> bool:
        return token is not None and text.startswith(self.decode([token]))

    def decode(self, ids: Sequence[int], *, keeps_special_tokens: bool = True) -> str:
        if not keeps_special_tokens:
            ids = [each for each in ids if each not in self.tokenizer.special_ids]
        return self.tokenizer.cleaned_up(self.tokenizer.decode(ids))

    def render(self, messages: Sequence[Message], *, asks_for_reply: bool) -> str:
        """Unless it `asks_for_reply`, the text stops within the last message, for the model to continue."""
        try:
            return self._render(messages, asks_for_reply)
        except UserError as error:
            others = [each for each in messages if each["role"] != "system"]
            if len(others) == len(messages):
                raise
            text = self._render(others, asks_for_reply)
            if self._needs_system_turn:
                raise UserError(f"{error}; leave out --system-prompt") from error
        if not self._has_dropped_system_turn:
            self._has_dropped_system_turn = True
            logger.warning("The chat template has no system turn, so prompts lack their task's description")
        return text

    def _render(self, messages: Sequence[Message], asks_for_reply: bool) -> str:
        if asks_for_reply:
            return self._template.render(messages, None, asks_for_reply=True)
        *earlier, last = messages
        # The space after the mark shows whether the template trims a message.
        marked = {**last, "content": f"{last['content']}{_END_MARK} "}
        text, mark, rest = self._template.render([*earlier, marked], None).rpartition(_END_MARK)
        if not mark:
            raise UserError("the chat template leaves out the start of the task's answer; leave out --chat")
        return text if rest.startswith(" ") else text.rstrip()

    @cached_property
    def _template(self) -> ChatTemplate:
        chat = self.codec.chat
        assert chat
        templates = with_system_prompt(self.tokenizer.chat_templates, self._saved_system_prompt)
        return ChatTemplate(templates["default"], self.tokenizer.named_tokens, chat.today)


def _context_length(stored: StoredModel) -> int:
    description = stored.description
    if description.architecture.n_positions or stored.backend == "native":
        return description.architecture.n_positions or description.context_length
    stated = read_optional_json(stored.folders[-1] / TOKENIZER_CONFIG_FILE).get("model_max_length")
    return int(stated) if isinstance(stated, int | float) and stated < _NO_LIMIT else _ASSUMED_CONTEXT
