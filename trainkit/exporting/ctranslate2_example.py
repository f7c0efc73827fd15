"""Runs the CTranslate2 model in this folder on text, with the model's own tokenizer, transforms and tags.

    python example.py "A dog runs."
    python example.py --beam-size 1 < source.txt > output.txt
    python example.py --help

example.json holds the settings, and lists the packages that this needs. Neither trainkit nor torch is one.
"""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import ctranslate2

NEWLINE = "｟newline｠"  # A line break within an input or an output.
AFFIXES = ("src_prefix", "src_suffix", "tgt_prefix", "tgt_suffix")
BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")
LINES_AT_ONCE = 32


def words_of(text: str) -> list[str]:
    return [each for each in re.split("[ \t\r]", text.replace(NEWLINE, f" {NEWLINE} ")) if each]


def tidied(text: str) -> str:
    return " ".join(words_of(text)).replace(f" {NEWLINE}", NEWLINE).replace(f"{NEWLINE} ", NEWLINE)


def spelt(piece: str) -> bytes:
    return bytes.fromhex(piece[3:5]) if BYTE_PIECE.fullmatch(piece) else piece.encode()


class Words:
    """The tokenizer of one side. Subclasses do more than split on spaces."""

    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        self.options = options

    def split(self, text: str) -> list[str]:
        return words_of(text)

    def join(self, tokens: list[str]) -> str:
        return tidied(" ".join(tokens))


class Characters(Words):
    def split(self, text: str) -> list[str]:
        names = {" ": "｟space｠", "\r": "｟space｠", "\t": "｟tab｠"}
        return [names.get(each, each) for each in re.findall(f"{NEWLINE}|.", text)]

    def join(self, tokens: list[str]) -> str:
        return "".join({"｟space｠": " ", "｟tab｠": "\t"}.get(each, each) for each in tokens)


class SentencePiece(Words):
    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        import sentencepiece

        self.options, self.model = (
            options,
            sentencepiece.SentencePieceProcessor(str(folder / options["file"])),
        )

    def split(self, text: str) -> list[str]:
        lines = (text if self.options["keeps_spaces"] else tidied(text)).split(NEWLINE)
        return [each for line in lines for each in (*self.model.encode(line, out_type=str), NEWLINE)][:-1]

    def join(self, tokens: list[str]) -> str:
        text = b"".join(spelt(each.replace("▁", " ")) for each in tokens).decode(errors="replace")
        if not self.options["keeps_spaces"]:
            return tidied(text)
        start = " " * self.options["marks_starts"]
        return NEWLINE.join(line.removeprefix(start) for line in text.split(NEWLINE))


class Bpe(Words):
    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        from subword_nmt.apply_bpe import BPE

        with (folder / options["file"]).open(encoding="utf-8") as codes:
            self.options, self.model = options, BPE(codes)

    def split(self, text: str) -> list[str]:
        end, tokens = self.options["end"], list[str]()
        for word in words_of(text.replace(end, f" {end} ")):
            tokens += [word] if word in (NEWLINE, end) else self.model.segment_tokens([word])
        return tokens

    def join(self, tokens: list[str]) -> str:
        return re.sub(f"@@( |$|(?={NEWLINE}))", "", super().join(tokens))


class OnmtTokenize(Words):
    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        import pyonmttok

        files = {options["file_key"]: str(folder / options["file"])} if options["file"] else {}
        self.options, self.model = options, pyonmttok.Tokenizer(**options["arguments"], **files)

    def split(self, text: str) -> list[str]:
        end, text = self.options["end"], text.replace(NEWLINE, "\n") if self.options["takes_breaks"] else text
        parts = (self.model(part, training=False) if part else () for part in text.split(end))
        return [each for part in parts for each in (*part, end)][:-1]

    def join(self, tokens: list[str]) -> str:
        text = self.model.detokenize(tokens)
        if self.options["file_key"] != "sp_model_path":
            return text
        parts = re.split(f"({BYTE_PIECE.pattern})", text)
        return b"".join(map(spelt, parts)).decode(errors="replace")


class HuggingFace(Words):
    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        from transformers import AutoTokenizer

        self.options = options
        self.model: Any = AutoTokenizer.from_pretrained(folder)

    def split(self, text: str) -> list[str]:
        given = {"text_target" if self.options["is_target"] else "text": text.replace(NEWLINE, "\n")}
        return self.model.convert_ids_to_tokens(self.model(**given, add_special_tokens=False).input_ids)

    def chat(self, text: str) -> list[str]:
        messages = [{"role": "user", "content": text.replace(NEWLINE, "\n")}]
        return self.split(
            self.model.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        )

    def join(self, tokens: list[str]) -> str:
        # A decoder drops the space that opens a text, so a token stands before a continuation.
        anchor = [self.model.eos_token] * self.options["continues"]
        before, text = (
            self.model.decode(self.model.convert_tokens_to_ids(each), **self.options["decoding"])
            for each in (anchor, anchor + tokens)
        )
        return text[len(before) :]


TOKENIZERS = {
    "words": Words,
    "characters": Characters,
    "sentencepiece": SentencePiece,
    "bpe": Bpe,
    "onmt_tokenize": OnmtTokenize,
    "huggingface_tokenize": HuggingFace,
}


def attached(first: str, second: str) -> str:
    is_apart = not (first and second) or first.endswith(NEWLINE) or second.startswith(NEWLINE)
    return first + second if is_apart else f"{first} {second}"


def before_loop(tokens: list[str]) -> list[str]:
    """An output that never ends is cut where four tokens first come again."""
    firsts: dict[tuple[str, ...], int] = {}
    for start in range(len(tokens) - 3):
        if firsts.setdefault(tuple(tokens[start : start + 4]), start) < start:
            return tokens[:start]
    return tokens


class Model:
    """`choices` replace the `defaults` of example.json. Bad ones raise ValueError."""

    def __init__(self, folder: Path, device: str = "cpu", **choices: Any) -> None:
        self.settings = settings = json.loads((folder / "example.json").read_text("utf-8"))
        if unknown := choices.keys() - settings["defaults"].keys():
            raise ValueError(f"this model takes no {min(unknown)}, only {', '.join(settings['defaults'])}")
        self.choices = settings["defaults"] | choices
        self.search = dict(settings["search"], beam_size=self.choices["beam_size"])
        if "beam_size" in choices:
            self.search |= {"sampling_topk": 1, "sampling_topp": 1, "sampling_temperature": 1}
        self._check(folder)
        self.tokenizers: dict[str, Any] = {
            side: TOKENIZERS[settings["tokenizer"]](folder, options)
            for side, options in settings["sides"].items()
        }
        self.normalizer = None
        if "normalize" in settings["before"]:
            from sacremoses import MosesPunctNormalizer

            self.normalizer = MosesPunctNormalizer(**settings["normalize"])
        kind = ctranslate2.Translator if settings["translates"] else ctranslate2.Generator
        self.runner = kind(str(folder), device=device)

    def _check(self, folder: Path) -> None:
        for key, value in self.choices.items():
            flag, known = f"--{key.replace('_', '-')}", self.settings["known"].get(key)
            if known and (value is None or (key.endswith("lang") and value not in known)):
                raise ValueError(f"this model needs {flag}, as one of: {', '.join(map(repr, known))}")
            if key in AFFIXES and key[4:] in self.settings["after"]:
                side = "source" if key.startswith("src") else "target"
                names = (f"{side}_vocabulary.json", "shared_vocabulary.json", "vocabulary.json")
                file = next(folder / each for each in names if (folder / each).exists())
                if lacking := set(words_of(value)) - set(json.loads(file.read_text("utf-8"))):
                    raise ValueError(f"{flag}: the model has no token {min(lacking)}")

    def _affix(self, side: str, name: str) -> str:
        return self.choices.get(f"{side}_{name}", "").replace("\n", NEWLINE).strip(" ")

    def encode(self, text: str, side: str = "src", skipped: Sequence[str] = ()) -> list[str]:
        """Runs the transforms on text, the tokenizer, and then the transforms on tokens."""
        before, after = ([n for n in self.settings[part] if n not in skipped] for part in ("before", "after"))
        text = text.replace("\n", NEWLINE)
        for name in before:
            if name == "normalize":
                assert self.normalizer
                text = self.normalizer.normalize(text)
            else:
                affix = self._affix(side, name)
                text = attached(affix, text) if name == "prefix" else attached(text, affix)
        tokens = self.tokenizers[side].split(text) if text.strip(" \t\r") else []
        for name in after:
            words = words_of(self._affix(side, name))
            tokens = words + tokens if name == "prefix" else tokens + words
        return tokens

    def decode(self, tokens: list[str]) -> str:
        """An output as one line, without its affixes."""
        tokens = [each for each in tokens if each not in self.settings["silent"]]
        for name in reversed(self.settings["after"]):
            words = words_of(self._affix("tgt", name))
            if name == "prefix" and tokens[: len(words)] == words:
                tokens = tokens[len(words) :]
            elif name == "suffix" and words and tokens[-len(words) :] == words:
                tokens = tokens[: -len(words)]
        text = re.sub("\r\n?|\n", NEWLINE, self.tokenizers["tgt"].join(tokens))
        for name in reversed(self.settings["before"]):
            affix = self._affix("tgt", name)
            if name == "prefix" and affix and text.lstrip(" ").startswith(affix):
                text = text.lstrip(" ").removeprefix(affix).removeprefix(" ")
            elif name == "suffix" and affix and text.endswith(affix):
                text = text.removesuffix(affix).removesuffix(" ")
        return text

    def __call__(self, lines: Sequence[str]) -> list[str]:
        """One output for each line."""
        forced = self.encode("", "tgt", skipped=("normalize", "suffix"))
        if self.settings["translates"]:
            return self._translate(lines, forced)
        return [self._generate(line, forced) for line in lines]

    def _limit(self, prompt: list[str], source: list[str]) -> int:
        """The most tokens that the model may write."""
        settings, limit, ratio = self.settings, self.choices["max_length"], self.settings["max_length_ratio"]
        if source and ratio:
            limit = min(limit or sys.maxsize, int(ratio * len(source)) + 5)
        elif source and ratio is None:
            limit = limit or 4 * len(source) + 40
        limit = limit or min(max(settings["context_length"] - len(prompt), 250), 8192)
        return min(max(limit, settings["min_length"]), settings["positions"] - len(prompt) + 1)

    def _checked(self, tokens: list[str], line: str) -> list[str]:
        if len(tokens) > (most := self.settings["most_tokens"]):
            raise ValueError(
                f"{line[:40]!r}... has {len(tokens)} tokens, and the model reads {most}; split it"
            )
        return tokens

    def _translate(self, lines: Sequence[str], forced: list[str]) -> list[str]:
        settings = self.settings
        before, after = settings["frames"][self.choices.get("src_lang", "")]
        sources = {
            at: self._checked([*before, *self.encode(line), *after], line)
            for at, line in enumerate(lines)
            if line.strip(" \t\r")
        }
        opening = settings["openings"][self.choices.get("tgt_lang", "")]
        prompt = opening + (settings["before_prefix"] + forced if forced else [])
        limits = {at: self._limit(prompt, source) for at, source in sources.items()}
        given = prompt[1:] or settings["forced_first"]
        results = self.runner.translate_batch(
            list(sources.values()),
            # CTranslate2 knows the first token, unless that names the language.
            [prompt[:1] * settings["starts_with_language"] + given] * len(sources),
            max_input_length=0,
            min_decoding_length=settings["min_length"] and settings["min_length"] + len(prompt) - 1,
            max_decoding_length=max(limits.values(), default=1) + len(prompt) - 1,
            **self.search,
        )
        outputs = [""] * len(lines)
        for (at, limit), result in zip(limits.items(), results, strict=True):
            written = result.hypotheses[0][len(prompt) - 1 :]
            if len(written) >= limit:
                written = written[: limit - settings["forces_end"]]
                if self.choices["max_length"] is None and settings["max_length_ratio"] is None:
                    written = before_loop(written)
                print(f"The output for {lines[at][:40]!r} was cut; see --max-length", file=sys.stderr)
            outputs[at] = self.decode(forced + written)
        return outputs

    def _generate(self, line: str, forced: list[str]) -> str:
        settings = self.settings
        if settings["chat"]:
            prompt = self.tokenizers["src"].chat(line)
        else:
            # A line that is to be continued has not reached its suffix yet.
            tokens = self.encode(line, skipped=["suffix"] * settings["continues_lines"])
            prompt = [*settings["openings"][""], *tokens, *forced] or self.search["end_token"][:1]
        (result,) = self.runner.generate_batch(
            [self._checked(prompt, line)],
            include_prompt_in_result=False,
            min_length=settings["min_length"],
            max_length=self._limit(prompt, []),
            **self.search,
        )
        return self.decode(forced + result.sequences[0])


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    folder = Path(__file__).resolve().parent
    settings = json.loads((folder / "example.json").read_text("utf-8"))
    parser = argparse.ArgumentParser(description="Writes one line of output for each text.")
    parser.add_argument("texts", nargs="*", help="without any, the lines of standard input")
    parser.add_argument("--device", choices=("cpu", "cuda", "auto"), default="cpu")
    for key, default in settings["defaults"].items():
        known = "".join(f"{each} " for each in settings["known"].get(key, ()))
        parser.add_argument(
            f"--{key.replace('_', '-')}",
            type=positive if key in ("beam_size", "max_length") else str,
            default=argparse.SUPPRESS,
            help=f"{known}(default: {default!r})".replace("%", "%%"),
        )
    if lacking := ", ".join(settings["lacking"]):
        parser.add_argument("--skip-transforms", action="store_true", help=f"run without {lacking}")
    choices = vars(parser.parse_args())
    if lacking and not choices.pop("skip_transforms"):
        parser.error(f"this script cannot apply {lacking}; do that yourself, and pass --skip-transforms")
    lines = iter(choices.pop("texts") or (each.decode().rstrip("\r\n") for each in sys.stdin.buffer))
    try:
        model = Model(folder, **choices)
        while batch := list(islice(lines, 1 if sys.stdin.isatty() else LINES_AT_ONCE)):
            sys.stdout.buffer.write("".join(f"{each}\n" for each in model(batch)).encode())
            sys.stdout.flush()
    except ImportError as error:
        parser.error(f"{error}; run: pip install {' '.join(settings['packages'])}")
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
