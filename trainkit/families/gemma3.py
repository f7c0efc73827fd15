"""Gemma 3 with its vision tower."""

from trainkit.families.gemma3_text import GEMMA3_TEXT
from trainkit.families.wrapper import TEXT_KEY, TINY_VISION, wrapper

GEMMA3 = wrapper(
    "gemma3",
    "Gemma3ForConditionalGeneration",
    [GEMMA3_TEXT],
    defaults={},
    tiny={TEXT_KEY: GEMMA3_TEXT.tiny, "vision_config": TINY_VISION, "mm_tokens_per_image": 4},
)
