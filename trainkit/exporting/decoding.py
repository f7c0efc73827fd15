"""Names the decoding settings that an export leaves behind."""

import logging
from collections.abc import Collection

from trainkit.config.sections.inference import InferenceConfig
from trainkit.config.sections.transform_options import AFFIX_KEYS

logger = logging.getLogger(__name__)

# Every export that decodes either has these, or gives the same lines without them.
_COMMON = (
    *("beam_size", "length_penalty", "alpha", "min_length", "max_length", "top_k", "top_p", "temperature"),
    *("repetition_penalty", "block_ngram_repeat", "ban_unk_token", "src_lang", "tgt_lang", *AFFIX_KEYS),
    *("seed", "batch_size", "batch_type", "with_score", "chat", "system_prompt"),
)


def warn_of_lost_settings(inference: InferenceConfig, subject: str, kept: Collection[str]) -> None:
    """`kept` are the keys that `subject` has beside the common ones. A key that is added later is named."""
    active = (key for key, value in inference.model_dump(exclude_defaults=True).items() if value is not False)
    if lost := [key for key in active if key not in (*_COMMON, *kept)]:
        logger.warning("%s does without these inference settings of the model: %s", subject, ", ".join(lost))
