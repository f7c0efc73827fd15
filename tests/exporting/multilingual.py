"""A tiny corpus from English into German and French, which only a tag tells apart."""

import io

from subword_nmt.learn_bpe import learn_bpe

from tests.support import WORDS, Project, write_lines

FRENCH_WORDS = "rouge vert petit grand chien chat maison jardin court dort sous près"
FRENCH = dict(zip(WORDS, FRENCH_WORDS.split(), strict=True))
LEARNING = (
    "training={train_steps: 220, batch_size: 384, learning_rate: 0.01, decay_method: linear}",
    "training={warmup_steps: 10, dropout: 0, attention_dropout: 0}",
)
ODD_LINES = [
    "  red   dog ",
    "red\tdog\rcat",
    "Ünknown ☃☃ ｆｕｌｌ width\u00a0dog",
    "dog <s> cat</s> <unk> <blank> <0x41>",
    "small <2fr> house <2de>.",
    "red｟newline｠dog ｟newline｠｟newline｠ cat",
    "Hund schläft",
]


def two_languages(project: Project, *keys: str) -> tuple[str, ...]:
    """The overrides for both corpora, with a tag under each of `keys`. German is the default."""
    lines = project.lines("train.src")
    write_lines(project.folder / "train.fr", [" ".join(map(FRENCH.get, each.split())) for each in lines])
    tags = {"main": "<2de>", "valid": "<2de>", "french": "<2fr>"}
    french = "data.french={path_src: train.src, path_tgt: train.fr}"
    return french, *(f"data.{name}.{key}={tag}" for name, tag in tags.items() for key in keys)


def bpe_codes(project: Project) -> str:
    """Learns codes, and returns their path."""
    text = io.StringIO("\n".join([*project.lines("train.src"), *project.lines("train.tgt")]))
    with (project.folder / "bpe.codes").open("w", encoding="utf-8") as codes:
        learn_bpe(text, codes, 30)
    return "bpe.codes"
