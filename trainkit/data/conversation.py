"""A table's example as a chat template takes it, and as plain text."""

import json
from typing import Any, NamedTuple

from trainkit.config.data import Side


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None

    @classmethod
    def of(cls, example: dict[str, Any]) -> "Conversation | None":
        if "messages" in example:
            return cls(example["messages"], example.get("tools"))
        if "prompt" not in example:
            return None
        turns = [("system", example.get("system") or None)]
        for prompt, response in (*example.get("history", ()), (example["prompt"], example.get("response"))):
            turns += [("user", prompt), ("assistant", response)]
        messages = [{"role": role, "content": text} for role, text in turns if text is not None]
        if "reasoning" in example:
            messages[-1]["reasoning_content"] = example["reasoning"]
        return cls(messages)

    @property
    def beyond_plain_text(self) -> str | None:
        """What it has that only a chat template can write."""
        if self.messages[0]["role"] == "system":
            return "a system prompt"
        return "a history" if len(self.messages) > 2 else "reasoning" if len(self.messages[-1]) > 2 else None

    def unanswered(self, system: str | None) -> "Conversation":
        """Without the replies at its end, and with `system` as its system turn if it has none."""
        messages = list(self.messages)
        while len(messages) > 1 and messages[-1]["role"] == "assistant":
            messages.pop()
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        return Conversation(messages, self.tools)


def texts_of(example: dict[str, Any]) -> dict[Side, str]:
    """What a model is given, and what it is to answer. Of a conversation, only emptiness can be read here."""
    if "messages" not in example:
        sides: dict[str, Side] = {
            "src": "src",
            "text": "src",
            "prompt": "src",
            "tgt": "tgt",
            "response": "tgt",
        }
        return {side: example[key] for key, side in sides.items() if key in example}
    replies = [
        each for each in example["messages"] if each["role"] == "assistant" and each.get("weight") != 0
    ]
    said = (json.dumps(each["tool_calls"]) if each.get("tool_calls") else each["content"] for each in replies)
    return {"src": " ".join(said)}
