"""transformers computes a from-scratch translation model's function, or the export names what it lacks."""

import numpy as np
import pytest
import torch
import transformers

import trainkit
from tests.padded import START, VOCABULARY, make_batch, padded_logits, random_model
from trainkit.config.sections.inference import InferenceConfig
from trainkit.config.sections.tokenizers import SpecialTokens
from trainkit.config.sections.transforms import TransformsConfig
from trainkit.data.codec.base import NativeCodec
from trainkit.errors import UserError
from trainkit.exporting.translation.folder import write_translation_model
from trainkit.formats.description import ModelDescription
from trainkit.formats.opening import StoredModel, open_model
from trainkit.formats.weights import in_memory
from trainkit.specs.model import StackConfig
from trainkit.tokenization.vocabulary import Vocabulary

TOKENS = ["<unk>", "<blank>", "<s>", "</s>", *map(str, range(4, VOCABULARY))]
IDS = np.random.default_rng(0).integers(4, VOCABULARY, 14)
TIED = {"share_embeddings": True, "share_decoder_embeddings": True}
SCALES = {"embedding_scale": 1.7, "attention_scale": 0.9, "residual_scale": 0.6, "logit_scale": 0.7}
BIASES = {"add_qkvbias": True, "add_final_linear_bias": True, "add_ffnbias": True}
LEARNED = {"position_encoding_type": "Learned", "n_positions": 40, "position_shift": 3}
CONCAT = {"position_encoding_type": "SinusoidalConcat", "position_shift": 2, "generator_bias": False}
POST = {"norm_position": "post"}
SHAPES = {
    "default": ("pegasus", {}),
    "tied": ("pegasus", {**TIED, **SCALES, **BIASES, "heads_kv": 2, "norm_eps": 0.01}),
    "learned": ("pegasus", {**LEARNED, "share_decoder_embeddings": True, "mlp_activation_fn": "gelu-tanh"}),
    "uneven": ("pegasus", {**TIED, "encoder": {"layers": 1, "heads": 2, "embedding_scale": 2.0}}),
    "unshifted": ("pegasus", {**CONCAT, "position_shift": 0}),
    "m2m100": ("m2m_100", {**CONCAT, **TIED, **SCALES}),
    "m2m100 untied": ("m2m_100", CONCAT),
    "marian": ("marian", {**POST, **TIED, **SCALES, **BIASES}),
    "marian untied": ("marian", {**POST, "position_encoding_type": "SinusoidalMarian"}),
    "marian with a head": ("marian", {**POST, "share_embeddings": True, "mlp_activation_fn": "silu"}),
    "mbart": ("mbart", {**TIED, "embedding_norm": True, "norm_eps": 0.01}),
    "mbart untied": ("mbart", {**LEARNED, **SCALES, "embedding_norm": True}),
    "bart": ("bart", {**POST, **LEARNED, **TIED, "embedding_norm": True}),
}


def export(model, folder, architecture=None, target=TOKENS):
    sides = {"src": Vocabulary(TOKENS, "<unk>"), "tgt": Vocabulary(target, "<unk>")}
    codec = NativeCodec(sides, [], TransformsConfig(), {}, SpecialTokens())
    description = ModelDescription(architecture or model.architecture, codec, 64, InferenceConfig())
    weights = in_memory({name: each.detach() for name, each in model.named_parameters()})
    stored = StoredModel("m", folder, description, lambda: weights)
    write_translation_model(stored, folder, torch.float32, original_base=False)


@torch.no_grad()
def assert_same_distribution(model, folder, ids=range(VOCABULARY)):
    """`ids` has the export's id for each target id."""
    theirs, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    ids = torch.tensor(ids)
    logits = theirs(torch.tensor(IDS[None]), decoder_input_ids=ids[[START, *IDS[:-1]]][None]).logits
    ours = padded_logits(model, make_batch([IDS], [IDS]))
    torch.testing.assert_close(logits.log_softmax(2)[..., ids], ours.log_softmax(2), atol=2e-4, rtol=0)
    return theirs


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_has_its_probabilities_in_transformers_also_once_saved_there(tmp_path, shape):
    family, keys = SHAPES[shape]
    export(model := random_model(torch.float32, **keys), tmp_path)
    theirs = assert_same_distribution(model, tmp_path)
    assert theirs.config.model_type == family
    theirs.save_pretrained(tmp_path / "again")
    assert_same_distribution(model, tmp_path / "again")


@pytest.mark.slow
def test_a_token_of_the_source_alone_gets_no_probability(tmp_path):
    target = [*TOKENS[:4], *TOKENS[:11:-1], *"abcdefgh"]
    export(model := random_model(torch.float32, **CONCAT), tmp_path, target=target)
    assert_same_distribution(model, tmp_path, [[*TOKENS, *"abcdefgh"].index(each) for each in target])


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["default", "m2m100", "marian", "marian untied", "mbart", "mbart untied"])
def test_trainkit_reads_an_export_as_transformers_does(tmp_path, shape):
    backend = "transformers" if shape == "mbart untied" else "auto"
    export(random_model(torch.float32, spread=0.6, **SHAPES[shape][1]), tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    lines = ["5 6 7", "9", "22 4 4 12"]
    inputs = tokenizer(lines, return_tensors="pt", padding=True)
    theirs = tokenizer.batch_decode(
        model.generate(**inputs, num_beams=1, max_length=7), skip_special_tokens=True
    )
    assert list(trainkit.predict(tmp_path, lines, beam_size=1, max_length=6, backend=backend)) == theirs
    codec = open_model(tmp_path, None, backend).description.codec
    assert (codec.framed_source([5], None, 9), codec.opening()) == ([5], [START])


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        (
            {"position_encoding_type": "Rotary", "layer_norm": "rms", "mlp_activation_fn": "gated-silu"},
            ["position_encoding_type: Rotary", "layer_norm: rms", "mlp_activation_fn: gated-silu"],
        ),
        ({"num_experts": 4, "sliding_window": 3}, ["num_experts: 4", "sliding_window: 3"]),
        ({**POST, **LEARNED, "norm_eps": 0.01}, ["Learned with", "position_shift: 3", "norm_eps: 0.01"]),
        ({"head_dim": 8, "logit_softcap": 2.0}, ["head_dim: 8", "logit_softcap"]),
        ({"encoder": {"norm_position": "sandwich"}}, ["norm_position, which differs", "sandwich"]),
    ],
    ids=["llama", "experts", "post", "heads", "uneven"],
)
def test_a_refusal_names_each_obstacle_and_a_fragment(tmp_path, keys, named):
    with pytest.raises(UserError, match="extends: transformer-marian") as caught:
        export(random_model(torch.float32, **keys), tmp_path)
    assert [each for each in named if each not in str(caught.value)] == []
    assert not any(tmp_path.iterdir())


def test_a_setting_that_is_added_later_is_refused(tmp_path):
    class Later(StackConfig):
        sinks: int = 0

    model = random_model(torch.float32)
    decoder = Later(**model.architecture.decoder.model_dump(), sinks=4)
    with pytest.raises(UserError, match="sinks: 4"):
        export(model, tmp_path, model.architecture.model_copy(update={"decoder": decoder}))
