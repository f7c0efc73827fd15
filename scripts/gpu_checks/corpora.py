"""Generated text, in which the word `w7` is token 7, and its tokenizer."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors

SPECIAL_TOKENS = ("<unk>", "<s>", "</s>", "<user>", "<assistant>")
START_ID, END_ID = 1, 2
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_CHAT_FRAME_TOKENS = 5


def write_tokenizer(folder: Path, vocabulary: int) -> None:
    tokens = [*SPECIAL_TOKENS, *(f"w{each}" for each in range(len(SPECIAL_TOKENS), vocabulary))]
    tokenizer = Tokenizer(models.WordLevel({token: each for each, token in enumerate(tokens)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START_ID)])
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _CHAT_TEMPLATE, **names}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def ids_of(line: str) -> list[int]:
    return [int(word.removeprefix("w")) for word in line.split()]


class Words:
    """Seeded lines, with Zipf's frequencies."""

    def __init__(self, vocabulary: int, seed: int = 0) -> None:
        self._random = np.random.default_rng(seed)
        self._vocabulary = vocabulary

    def line(self, length: int) -> str:
        ranks = (self._vocabulary - len(SPECIAL_TOKENS)) ** self._random.random(length)
        return " ".join(f"w{each}" for each in (len(SPECIAL_TOKENS) - 1 + ranks.astype(int)).tolist())

    def lengths(self, count: int, shortest: int, longest: int) -> list[int]:
        return self._random.integers(shortest, longest + 1, count).tolist()

    def write_lines(self, path: Path, count: int, shortest: int, longest: int) -> None:
        _write(path, map(self.line, self.lengths(count, shortest, longest)))

    def write_pairs(self, folder: Path, count: int, shortest: int, longest: int) -> None:
        """`src.txt` and `tgt.txt`. A target is up to a quarter shorter than its source."""
        lengths = self.lengths(count, shortest, longest)
        shares = self._random.uniform(0.75, 1, count)
        _write(folder / "src.txt", map(self.line, lengths))
        _write(folder / "tgt.txt", map(self.line, np.ceil(shares * lengths).astype(int)))

    def write_chats(self, path: Path, count: int, shortest: int, longest: int) -> None:
        """The lengths include the template's tokens. A third of each chat is the user's."""
        _write(path, map(self._chat, self.lengths(count, shortest, longest)))

    def _chat(self, length: int) -> str:
        words = length - _CHAT_FRAME_TOKENS
        turns = {"user": self.line(words // 3), "assistant": self.line(words - words // 3)}
        return json.dumps({"messages": [{"role": role, "content": text} for role, text in turns.items()]})


def _write(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
