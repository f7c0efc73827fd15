"""CTranslate2 computes each setting that the export translates, and the export refuses all others."""

import ctranslate2
import numpy as np
import pytest
import torch

from tests.padded import START, VOCABULARY, make_batch, padded_logits, random_model
from trainkit.config.sections.inference import InferenceConfig
from trainkit.config.sections.tokenizers import SpecialTokens
from trainkit.config.sections.transforms import TransformsConfig
from trainkit.data.codec.base import NativeCodec
from trainkit.errors import UserError
from trainkit.exporting.ctranslate2 import write_ctranslate2
from trainkit.formats.description import ModelDescription
from trainkit.formats.opening import StoredModel
from trainkit.formats.weights import in_memory
from trainkit.specs.model import StackConfig
from trainkit.tokenization.vocabulary import Vocabulary

TOKENS = ["<unk>", "<blank>", "<s>", "</s>", *map(str, range(4, VOCABULARY))]
IDS = np.random.default_rng(0).integers(4, VOCABULARY, 14)
ROTARY = {"architecture": "transformer_lm", "position_encoding_type": "Rotary"}
SCALES = {"embedding_scale": 1.7, "attention_scale": 0.9, "residual_scale": 0.6, "logit_scale": 0.7}
LONGROPE = {
    "scaling_type": "longrope",
    "short_factor": [1.2, 1.5],
    "long_factor": [3.0, 7.0],
    "rotary_dim": 4,
}
SHAPES = {
    "scales": {**SCALES, "add_ffnbias": True, "add_final_linear_bias": True},
    "post": {**SCALES, "norm_position": "post", "position_encoding_type": "SinusoidalMarian"},
    "shifted": {
        "position_encoding_type": "Learned",
        "n_positions": 40,
        "position_shift": 2,
        "embedding_norm": True,
    },
    "gemma translation": {"layer_norm": "gemma-rms", "logit_softcap": 1.5, "embedding_scale": 1.0},
    "rotary translation": {"position_encoding_type": "Rotary", "nope_layers": [0]},
    "post language": {**ROTARY, "norm_position": "post", "embedding_norm": True, "sliding_window": 3},
    "window": {"architecture": "transformer_lm", "sliding_window": 4},
    "parallel": {**ROTARY, **SCALES, "parallel_residual": True},
    "nope": {**ROTARY, "nope_layers": [0]},
    "sandwich": {
        **ROTARY,
        "norm_position": "sandwich",
        "layer_norm": "gemma-rms",
        "mlp_activation_fn": "gated-gelu-tanh",
        "heads_kv": 2,
        "query_norm": True,
        "key_norm": True,
        "attention_softcap": 1.5,
        "logit_softcap": 2.0,
        "sliding_window": 4,
        "full_attention_layers": [1],
        "rope_config": {"rotary_theta_local": 5.0, "scaling_type": "linear", "rotary_interleave": False},
    },
    "longrope": {
        **ROTARY,
        "head_dim": 8,
        "add_qkvbias": True,
        "rope_config": {**LONGROPE, "original_max_position_embeddings": 32, "attention_factor": 1.3},
    },
}


def export(model, folder, architecture=None):
    sides = dict.fromkeys(["src", "tgt"] if model.encoder else ["src"], Vocabulary(TOKENS, "<unk>"))
    codec = NativeCodec(sides, [], TransformsConfig(), {}, SpecialTokens())
    description = ModelDescription(architecture or model.architecture, codec, 64, InferenceConfig())
    weights = in_memory({name: each.detach() for name, each in model.named_parameters()})
    write_ctranslate2(
        StoredModel("m", folder, description, lambda: weights), folder, "float32", original_base=False
    )
    return str(folder)


@torch.no_grad()
def logprobs(model, ids):
    batch = make_batch([IDS] if model.encoder else None, [np.array(ids)])
    return padded_logits(model, batch)[0].log_softmax(1)[range(len(ids)), ids]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_prompt_and_a_cached_output_score_as_in_the_padded_model(tmp_path, shape):
    model = random_model(torch.float32, **SHAPES[shape])
    folder, text = export(model, tmp_path), [TOKENS[each] for each in IDS]
    search = {"beam_size": 1, "return_scores": True, "length_penalty": 0, "end_token": "<blank>"}
    if model.encoder:
        runner, given = ctranslate2.Translator(folder), 0
        (scored,) = runner.score_batch([text], [text])
        (found,) = runner.translate_batch(
            [text], min_decoding_length=0, max_decoding_length=9, return_end_token=True, **search
        )
        written = found.hypotheses[0]
    else:
        runner, given, prompt = ctranslate2.Generator(folder), 6, [TOKENS[START], *text]
        (scored,) = runner.score_batch([prompt])
        search |= {"include_prompt_in_result": False, "return_end_token": True}
        (found,) = runner.generate_batch([prompt[: given + 1]], max_length=9, **search)
        written = [*text[:given], *found.sequences[0]]
    np.testing.assert_allclose(scored.log_probs[: len(IDS)], logprobs(model, IDS), atol=2e-4)
    wanted = logprobs(model, [TOKENS.index(each) for each in written])[given:].sum()
    assert found.scores[0] == pytest.approx(float(wanted), abs=1e-3)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"num_experts": 4}, "num_experts: 4"),
        ({"clip_qkv": 1.0}, "clip_qkv"),
        ({"norm_position": "output"}, "norm_position: output"),
        ({"norm_position": "sandwich"}, "sandwich in a translation model"),
        ({**ROTARY, "norm_position": "sandwich", "residual_scale": 0.5}, "norm_position"),
        ({**ROTARY, "parallel_residual": True, "layer_norm": "rms"}, "parallel_residual"),
        ({**ROTARY, "rope_config": {"query_scaling_beta": 0.1}}, "query_scaling_beta"),
        (
            {
                **ROTARY,
                "layer_norm": "rms",
                "query_norm": True,
                "key_norm": True,
                "qk_norm_across_heads": True,
            },
            "across",
        ),
    ],
)
def test_what_it_cannot_compute_is_refused(tmp_path, keys, named):
    with pytest.raises(UserError, match=named):
        export(random_model(torch.float32, **keys), tmp_path)


def test_a_setting_that_is_added_later_is_refused(tmp_path):
    class Later(StackConfig):
        sinks: int = 0

    model = random_model(torch.float32, **ROTARY)
    decoder = Later(**model.architecture.decoder.model_dump(), sinks=4)
    with pytest.raises(UserError, match="sinks: 4"):
        export(model, tmp_path, model.architecture.model_copy(update={"decoder": decoder}))
