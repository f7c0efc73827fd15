"""Refuses a corpus that a model cannot read, before any of it is encoded."""

import logging

from trainkit.config.spelling import did_you_mean
from trainkit.data.codec import TextCodec
from trainkit.data.corpus import Corpus
from trainkit.data.published_codec import HFCodec
from trainkit.errors import UserError

logger = logging.getLogger(__name__)


def no_template(codec: TextCodec) -> str:
    """Only a Hugging Face tokenizer takes a recipe's `chat_template`, so the mend depends on the codec."""
    if isinstance(codec, HFCodec):
        return "this model has no chat template; give one with the recipe's chat_template"
    return (
        "this model has no chat template, and only a Hugging Face tokenizer can be given one; use a table of"
        " prompts and responses alone, or a model that is published or was trained with huggingface_tokenize"
    )


def check_corpus_kind(corpus: Corpus, codec: TextCodec) -> None:
    where, config = f"corpus {corpus.name}", corpus.config
    if codec.translates and corpus.layout not in ("pairs", "prompts"):
        fault = f"{corpus.describe_files()} holds {corpus.layout}, but a translation model needs pairs"
        raise UserError(f"{where}: {fault}; name their columns with `fields: {{src: ..., tgt: ...}}`")
    if corpus.layout == "conversations" and codec.chat is None:
        raise UserError(f"{where}: {corpus.describe_files()} holds conversations, but {no_template(codec)}")
    if codec.languages or "normalize" not in corpus.transforms:
        languages = {f"data.{corpus.name}.{key}": getattr(config, key) for key in ("src_lang", "tgt_lang")}
        check_languages(codec, languages)
    if codec.chat and corpus.layout in ("prompts", "conversations"):
        for name in codec.pipeline(corpus.transforms, config).beyond_objection:
            logger.warning("%s: %s has no effect on what goes through the chat template", where, name)


def _check_language_is_used(key: str, codec: TextCodec) -> None:
    """A corpus's language still tells how it is scored. A flag's would be taken for a choice."""
    if key.startswith("--"):
        hint = (
            "choose by its tag, with --src-prefix or --tgt-prefix"
            if "prefix" in codec.transforms
            else "leave it out"
        )
        raise UserError(f"{key} cannot act, as this model has no language tokens; {hint}")
    if not (codec.translates and key.endswith("tgt_lang")):
        logger.warning("%s has no effect: this model has no language tokens", key)


def check_languages(codec: TextCodec, languages: dict[str, str | None]) -> None:
    """`languages` go by the name under which the user gives each."""
    known = codec.languages
    for key, language in languages.items():
        if language and not known:
            _check_language_is_used(key, codec)
        elif known and language not in known:
            fault = (
                f"is `{language}`, which this model lacks"
                if language
                else "is needed by this multilingual model"
            )
            begun = [each for each in known if language and each.lower().startswith(language.lower()[:3])]
            some = f"its languages are spelt as in {', '.join((begun or list(known))[:4])}"
            raise UserError(f"{key} {fault}; {(language and did_you_mean(language, known)) or some}")
