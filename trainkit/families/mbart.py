"""mBART: BART with its norms before the sublayers, and a final one. cc25 and 50 differ in the tokenizer."""

from dataclasses import replace

from trainkit.families.bart import BART, LEARNED, read_bart

MBART = replace(
    BART,
    model_type="mbart",
    model_class="MBartForConditionalGeneration",
    headless_class="MBartModel",
    defaults={**BART.defaults, "decoder_start_token_id": None},
    from_hf=lambda config: read_bart(config, LEARNED, embedding_norm=True),
    tiny={**BART.tiny, "scale_embedding": True, "activation_function": "relu", "decoder_start_token_id": 2},
)
