"""Calibration data that a language model writes itself."""

from dataclasses import replace
from itertools import count

from trainkit.config.sections.inference import InferenceConfig
from trainkit.formats.description import ModelDescription
from trainkit.generation.generator import Generator
from trainkit.generation.predictor import Predictor, PromptTooLong, chat_format, sampled
from trainkit.generation.scheduling import generate_all
from trainkit.models.base import Model
from trainkit.records import Batch, common_length

# A question gets at most this share of a window.
_QUESTION_SHARE = 0.25
_TOKENS_AT_ONCE, _BATCH_TOKENS = 16384, 2048


def own_batches(model: Model, description: ModelDescription, window: int, windows: int) -> list[Batch]:
    """Samples at temperature 1, which have the model's own distribution. They are the same each time.

    A chat model writes both turns: it goes on from where its template has the user's words, and then replies.
    """
    keys = description.inference.model_dump(include={"chat", "system_prompt", "tgt_lang"}, exclude_unset=True)
    config = InferenceConfig(**keys, top_p=1, batch_type="tokens", batch_size=_TOKENS_AT_ONCE)
    predictor, codec = Predictor(model, description, config), description.codec
    numbers = count()

    def continued(prompts: list[list[int]], length: int) -> list[list[int]]:
        groups = []
        for request in (predictor.request(each, None) for each in prompts):
            params = replace(request.params, max_length=max(length - len(request.prompt), 1))
            groups.append([sampled(replace(request, params=params), 0, next(numbers))])
        outputs = generate_all(Generator(model), groups, config, lambda: False)
        return [each.tokens for (each,) in outputs]

    def asking(question: list[int]) -> list[int]:
        text = predictor.spelled([each for each in question if each not in codec.end_ids], opening)
        try:
            return predictor.request_for(text.strip() or "?", "a question").prompt[: max(window - 1, 1)]
        except PromptTooLong:
            return opening

    has_template = chat_format(codec, config) is not None
    one, other = (predictor.request_for(each * has_template, "a prompt").prompt for each in "a1")
    opening = one[: common_length(one, other)] or [codec.end_id]
    sequences, left = list[list[int]](), window * windows
    while left:
        prompts = [opening] * min(2 * left // window + 1, windows)
        if has_template:
            length = min(len(opening) + int(_QUESTION_SHARE * window), window)
            prompts = list(map(asking, continued(prompts, length)))
        for prompt, output in zip(prompts, continued(prompts, window), strict=True):
            sequences += [ids] if (ids := [*prompt, *output][: min(window, left)]) else []
            left -= len(ids)
    rows = max(_BATCH_TOKENS * len(sequences) // (window * windows), 1)
    return [
        Batch.of(some, some) for at in range(0, len(sequences), rows) for some in [sequences[at : at + rows]]
    ]
