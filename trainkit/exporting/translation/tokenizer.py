"""The tokenizer of an export, which frames a source as the model was trained, and takes its tags."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, normalizers, pre_tokenizers, processors

from trainkit.config.sections.inference import InferenceConfig
from trainkit.data.codec.base import NativeCodec
from trainkit.data.codec.hf import HFCodec
from trainkit.exporting.affixes import Affix
from trainkit.exporting.translation.splitters import HIDDEN, SPLITTERS, any_of, escaped, restoring, rewriting
from trainkit.exporting.translation.tokens import TokenTable
from trainkit.readers.words import NEWLINE, split_words
from trainkit.storage import read_json, write_json
from trainkit.tokenization.hf_settings import GENERIC, PIPELINE_FILE, TOKENIZER_CONFIG_FILE

# With these, transformers would frame a text in a way of its own.
_FRAMING_OPTIONS = ("add_bos_token", "add_eos_token", "src_lang", "tgt_lang")


class ConvertedTokenizer:
    """One that trainkit has built, as a tokenizer.json.

    It adds the default source prefix and suffix, unless the text has one of the `known` ones already.
    """

    def __init__(self, codec: NativeCodec, affixes: Mapping[str, Affix]) -> None:
        self._codec, self._affixes = codec, affixes
        self._splitter = SPLITTERS[codec.tokenizer_name](codec)

    def obstacles(self) -> Iterator[str]:
        yield from self._splitter.obstacles()
        for key in ("src_prefix", "src_suffix") if self._codec.tokenizer_name == "bpe" else ():
            affix, end = self._affixes[key], self._codec.specials.eos_token
            if any(not affix.is_text or end in each for each in affix.known):
                yield f"{key} as a whole token, which BPE's merges cannot make"

    @cached_property
    def table(self) -> TokenTable:
        return TokenTable.of(self._codec, self._splitter.pieces())

    @property
    def pad_id(self) -> int:
        return self._codec.vocabularies["src"][self._codec.specials.pad_token]

    def spelling(self, token: str) -> str:
        return self._splitter.spelling(token)

    def write(self, folder: Path, inference: InferenceConfig, options: dict[str, Any]) -> None:
        """`options` go into its config."""
        splitter, specials = self._splitter, self._codec.specials
        ids = {self.spelling(token): index for index, token in enumerate(self.table.tokens)}
        tokenizer = Tokenizer(splitter.model(ids))
        tokenizer.normalizer = normalizers.Sequence(self._normalizers())
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitter.pre_tokenizers(self.table.tokens))
        tokenizer.decoder = decoders.Sequence(self._decoders())
        # The unknown token is not among them, or `skip_special_tokens` would drop it from a translation.
        named = {"bos": specials.start_token, "eos": specials.eos_token, "pad": specials.pad_token}
        roles = {f"{role}_token": self.spelling(token) for role, token in named.items()}
        tokenizer.add_special_tokens([AddedToken(each, normalized=False) for each in roles.values()])
        tokenizer.save(str(folder / PIPELINE_FILE), pretty=False)
        config = {
            "tokenizer_class": GENERIC,
            "model_input_names": ["input_ids", "attention_mask"],
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
        }
        write_json(folder / TOKENIZER_CONFIG_FILE, config | roles | options)

    def _normalizers(self) -> list[Any]:
        splitter, own = self._splitter, self._splitter.normalizers()
        steps = [normalizers.Replace("\n", NEWLINE), *self._default_affixes(), *own]
        if start := splitter.line_start:
            # With a line break before it, the first line is like the others.
            steps += [
                normalizers.Prepend("\n"),
                rewriting("\n(?=[^\n])", f"\n{start}"),
                rewriting("\\A\n", ""),
            ]
        normalized, space = normalizers.Sequence(own).normalize_str, splitter.space
        for key in ("src_prefix", "src_suffix"):
            affix = self._affixes[key]
            for tag in () if affix.is_text else sorted(affix.known, key=len, reverse=True):
                typed = escaped(normalized(tag))
                tokens = "".join(f"{self.spelling(each)} " for each in split_words(tag))
                if key == "src_prefix":
                    steps.append(rewriting(rf"\A{start}{typed}{space}", tokens + start))
                else:
                    steps.append(rewriting(rf"{space}{typed}\z", f" {tokens}"))
        return steps

    def _default_affixes(self) -> Iterator[Any]:
        """Each is added, and taken off again if the text has its own."""
        prefix, suffix = self._affixes["src_prefix"], self._affixes["src_suffix"]
        if prefix.default:
            added = prefix.default + " " * (not (prefix.is_text and prefix.default.endswith(NEWLINE)))
            yield normalizers.Prepend(added)
            yield rewriting(rf"\A{escaped(added)}(?=(?:{any_of(prefix.known)}) )", "")
        if suffix.default:
            added = " " * (not (suffix.is_text and suffix.default.startswith(NEWLINE))) + suffix.default
            yield rewriting(r"\z", added)
            yield rewriting(rf"(?<={any_of(f' {each}' for each in suffix.known)}){escaped(added)}\z", "")

    def _decoders(self) -> list[Any]:
        joiners = [restoring(rf"\A{HIDDEN}", ""), *self._splitter.joiners()]
        join, of_tokens, of_text = decoders.Sequence(joiners).decode, [], []
        for key, as_tokens, as_text in (
            ("tgt_prefix", r"\A(?:{})", r"\A *(?:{}) ?"),
            ("tgt_suffix", r"(?:{})\z", r" ?(?:{})\z"),
        ):
            affix = self._affixes[key]
            if affix.known and affix.is_text:
                texts = (each.replace(NEWLINE, "\n") for each in affix.known)
                of_text.append(restoring(as_text.format(any_of(texts)), ""))
            elif affix.known:
                texts = (join([*map(self.spelling, split_words(each))]) for each in affix.known)
                of_tokens.append(restoring(as_tokens.format(any_of(texts)), ""))
        return [*joiners, *of_tokens, *self._splitter.cleaners(), *of_text]


class PublishedTokenizer:
    """A Hugging Face one. Training put its own special tokens around a text, and not the tokenizer's."""

    def __init__(self, codec: HFCodec, affixes: Mapping[str, Affix]) -> None:
        self._codec, self._affixes = codec, affixes
        self.table = TokenTable.unchanged(codec)

    def obstacles(self) -> Iterator[str]:
        used = (key for key, affix in self._affixes.items() if affix.known)
        yield from (f"{key} beside huggingface_tokenize, whose tokenizer would not apply it" for key in used)

    @property
    def pad_id(self) -> int:
        """The attention mask hides padding, so the end token does where there is none."""
        own = self._codec.tokenizer.pad_id
        return own if own is not None and own < len(self.table.tokens) else self._codec.end_id

    def spelling(self, token: str) -> str:
        return token

    def write(self, folder: Path, inference: InferenceConfig, options: dict[str, Any]) -> None:
        codec, tokens = self._codec, self.table.tokens
        languages = inference.model_dump(include={"src_lang", "tgt_lang"})
        chosen = {key: each for key, each in languages.items() if each in codec.languages}
        codec.tokenizer.write(folder, **chosen, pad_token=tokens[self.pad_id])
        config = read_json(folder / TOKENIZER_CONFIG_FILE)
        if codec.languages or not (folder / PIPELINE_FILE).exists():
            # Its class frames a text as training did.
            options = {key: each for key, each in options.items() if key != "tokenizer_class"}
        else:
            tokenizer, end = Tokenizer.from_file(str(folder / PIPELINE_FILE)), tokens[codec.end_id]
            tokenizer.post_processor = processors.TemplateProcessing(
                single=["$A", "end"], special_tokens=[{"id": "end", "ids": [codec.end_id], "tokens": [end]}]
            )
            tokenizer.save(str(folder / PIPELINE_FILE), pretty=False)
            config = {key: each for key, each in config.items() if key not in _FRAMING_OPTIONS}
            config["tokenizer_class"] = GENERIC
        write_json(folder / TOKENIZER_CONFIG_FILE, config | options)
