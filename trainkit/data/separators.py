"""Puts a line break between a plain prompt and its reply, where they would otherwise run together."""

import logging

from trainkit.config.transforms import PROMPT_END
from trainkit.data.codec import TextCodec
from trainkit.data.corpus import Corpora, Corpus
from trainkit.text.words import NEWLINE

logger = logging.getLogger(__name__)


def separate_prompts(corpora: Corpora, codec: TextCodec) -> None:
    """By the `suffix` transform, so that the model is saved with it and prediction adds it too."""
    if codec.translates or codec.separates_texts:
        return
    everything = dict.fromkeys([*corpora.training, *corpora.validation])
    plain = [
        each for each in everything if each.layout == "pairs" or (each.layout == "prompts" and not codec.chat)
    ]
    own_form = {"prefix", "suffix", PROMPT_END}
    if any(own_form & set(each.transforms) for each in plain) or not any(map(_runs_together, plain)):
        return
    if NEWLINE in codec.output_vocabulary or codec.tokenizer_name == "huggingface_tokenize":
        logger.info(
            "A line break separates each prompt from its reply; the suffix transform sets another text"
        )
        for corpus in plain:
            corpus.transforms = ["suffix", *corpus.transforms]
            corpus.config = corpus.config.model_copy(update={"src_suffix": NEWLINE})


def _runs_together(corpus: Corpus) -> bool:
    """A completion that goes on with its prompt's sentence brings its own space."""
    span = next(corpus.shuffled(0, len(corpus), 0))
    pairs = [(each.texts["src"], each.texts["tgt"]) for each in span.records() if "tgt" in each.texts]
    joints = (
        prompt.replace(NEWLINE, "\n")[-1:] + reply.replace(NEWLINE, "\n")[:1] for prompt, reply in pairs
    )
    return 2 * sum(not any(map(str.isspace, each)) for each in joints) > len(pairs)
