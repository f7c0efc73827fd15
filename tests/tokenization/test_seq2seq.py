"""An encoder-decoder's sources, labels and decoder inputs are those of transformers."""

import json
import pickle

import pytest
import torch
import transformers
from transformers.models.bart.modeling_bart import shift_tokens_right
from transformers.models.mbart.modeling_mbart import shift_tokens_right as rotate_tokens_right

from tests.tokenizers import SENTENCES, write_tokenizer
from trainkit.data.codec.hf import Framing, HFCodec
from trainkit.errors import UserError
from trainkit.tokenization.hf import HFTokenizer

MODEL_TYPES = {"mbart50": "mbart", "byt5": "t5"}
TEXTS = [*SENTENCES[3:6], ">>deu<< the dog", ">>xyz<<the  dog ", "é中 a <unk> b </s> c", "a <extra_id_3> b"]


def folder_of(tmp_path, kind, **options):
    write_tokenizer(folder := tmp_path / kind, kind)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))
    (folder / "config.json").write_text(json.dumps({"model_type": MODEL_TYPES.get(kind, kind)}))
    return folder


def codec_of(tokenizer, model_type):
    framing = Framing.published(model_type, tokenizer, (), 7)
    return HFCodec.of(tokenizer, len(tokenizer.tokens), framing, translates=True)


def assert_framed_as_in_transformers(codec, folder, model_type):
    languages = {"src_lang": "fr_XX", "tgt_lang": "de_DE"} if model_type == "mbart" else {}
    theirs, pipeline = transformers.AutoTokenizer.from_pretrained(folder, **languages), codec.pipeline()
    for text in TEXTS:
        wanted, tokens = theirs(text, text_target=text), pipeline.apply({"src": text, "tgt": text}).tokens
        source, target = (codec.output_vocabulary.ids_of(tokens[side]) for side in ("src", "tgt"))
        assert codec.framed_source(source, languages.get("src_lang"), 999) == wanted.input_ids
        short = theirs(text, truncation=True, max_length=4).input_ids
        assert codec.framed_source(source, languages.get("src_lang"), 4) == short
        framed, labels = codec.framed_target(target, languages.get("tgt_lang")), torch.tensor([wanted.labels])
        inputs = rotate_tokens_right(labels, 1) if languages else shift_tokens_right(labels, 1, 7)
        assert (framed[:-1], framed[1:]) == (inputs[0].tolist(), wanted.labels)
        if text in SENTENCES:
            assert codec.decode_output(wanted.labels, pipeline) == text


@pytest.mark.parametrize("kind", ["bart", "marian", "mbart", "mbart50", "t5", "pegasus", "byt5"])
def test_ids_and_labels_are_the_same_before_and_after_writing(tmp_path, kind):
    folder, model_type = folder_of(tmp_path, kind), MODEL_TYPES.get(kind, kind)
    tokenizer = HFTokenizer.load(folder)
    assert_framed_as_in_transformers(codec_of(tokenizer, model_type), folder, model_type)
    grown = pickle.loads(pickle.dumps(tokenizer.with_tokens(["the  dog"])))
    for name, config in (("ours", {"format": "trainkit"}), ("theirs", {"model_type": model_type})):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        grown.write(tmp_path / name)
    for name in ("ours", "theirs"):
        codec = codec_of(HFTokenizer.load(tmp_path / name), model_type)
        assert codec.fingerprint == codec_of(grown, model_type).fingerprint
        assert_framed_as_in_transformers(codec, tmp_path / "theirs", model_type)


def test_marian_splits_a_target_by_its_own_model(tmp_path):
    tokenizer = HFTokenizer.load(folder_of(tmp_path, "marian", tokenizer_class=None))
    assert tokenizer.encode(SENTENCES[0]) != tokenizer.encode_target(SENTENCES[0])
    assert tokenizer.tokens[tokenizer.encode(">>deu<< the")[0]] == ">>deu<<"


@pytest.mark.parametrize("kind", ["bart", "mbart"])
def test_a_model_trained_from_scratch_only_ends_its_texts(tmp_path, kind):
    tokenizer = HFTokenizer.load(folder_of(tmp_path, kind))
    codec = HFCodec.of(tokenizer, len(tokenizer.tokens), Framing(), translates=True)
    assert (codec.framed_source([9], "de_DE", 5), codec.framed_target([9], "de_DE")) == ([9, 2], [2, 9, 2])


def test_what_would_be_framed_wrongly_is_refused(tmp_path):
    with pytest.raises(UserError, match="separate_vocabs"):
        HFTokenizer.load(folder_of(tmp_path, "marian", separate_vocabs=True))
    with pytest.raises(UserError, match="marks languages"):
        codec_of(HFTokenizer.load(folder_of(tmp_path, "bart", src_lang="java")), "plbart")
