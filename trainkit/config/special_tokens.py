"""The special tokens of trainkit's own vocabularies, which a recipe spells and a model folder keeps."""

from collections.abc import Iterator

from trainkit.config.section import Diagnostic, Section, Text, option


class SpecialTokens(Section):
    """The spelling of the special tokens."""

    unk_token: Text = option("<unk>", "Stands for a token that the vocabulary lacks.")
    pad_token: Text = option("<blank>", "The padding token. It has an id, but batches hold no padding.")
    bos_token: Text = option("<s>", "The start token.")
    eos_token: Text = option("</s>", "The end token.")
    decoder_start_token: str | None = option(
        None, "The decoder's first input. Unset: `bos_token`. Empty: a language model has none."
    )

    @property
    def start_token(self) -> str:
        return self.decoder_start_token or self.bos_token

    def special_tokens(self) -> list[str]:
        """Each distinct special token, in the order of its usual id."""
        named = (self.unk_token, self.pad_token, self.bos_token, self.eos_token, self.start_token)
        return list(dict.fromkeys(named))

    def conflicts(self) -> Iterator[Diagnostic]:
        if self.unk_token == self.eos_token:
            yield Diagnostic("unk_token", "must differ from eos_token, or an unknown word would end the text")
