"""Requests for the random models of `tests.padded`."""

from tests.padded import END, START
from trainkit.config.sections.inference import InferenceConfig
from trainkit.formats.hf.generation import TokenRules
from trainkit.generation.request import Request, SamplingParams

BANNED = [1, START]


def params_for(limit, stop=None, **keys):
    """`keys` are those of a recipe's `inference:`."""
    rules = TokenRules(banned=tuple(BANNED))
    return SamplingParams.from_config(
        InferenceConfig(**keys), end_ids=(END,), max_length=limit, stop=stop, token_rules=rules
    )


def request_for(model, ids, limit, seed=0, **keys):
    """`ids` are the source, or a language model's prompt."""
    prompt, source = ([START], ids) if model.encoder else ([START, *ids], None)
    return Request(prompt, source, params_for(limit, **keys), seed)
