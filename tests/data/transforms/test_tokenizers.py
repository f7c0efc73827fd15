import io
import random
import sys
from collections import Counter

import pyonmttok
import pytest
from hypothesis import given
from hypothesis import strategies as st
from subword_nmt.apply_bpe import BPE

from tests.data.transforms.support import learn_codes, pipeline
from tests.support import sentence_pairs
from trainkit.errors import UserError
from trainkit.readers.words import NEWLINE
from trainkit.tokenization.bpe import Merges
from trainkit.tokenization.onmt import _library_tokenizer
from trainkit.tokenization.sentencepiece import train_subword_model

LINES = [text for pair in sentence_pairs(100, seed=3) for text in pair] + ["aaaa aaaaa abab ababab a"] * 30
CODES = learn_codes(LINES, 60)
WORDS = st.lists(st.text("abdegnrsßü", min_size=1, max_size=12) | st.sampled_from(" ".join(LINES).split()))
SENTENCE = "The RED dog's 12 Häuser, (small-ish) cost $3.50!"


def with_codes(name, codes=CODES, **options):
    merges = Merges(codes.encode())
    return pipeline(name, context={"subwords": {"src": merges, "tgt": merges}}, **{name: options})


def split(own, text, generator=None):
    return own.apply({"src": text}, generator).tokens["src"]


@pytest.mark.parametrize("codes", [CODES, "a a\na </w>\naa a</w>\ne n\nen </w>\n"], ids=["0.2", "0.1"])
@given(WORDS)
def test_bpe_splits_as_subword_nmt_does_and_joins_again(codes, words):
    own, text = with_codes("bpe", codes), " ".join(words)
    assert split(own, text) == BPE(io.StringIO(codes)).segment_tokens(words)
    assert own.restore(split(own, text), "tgt") == text


def test_bpe_dropout_has_subword_nmts_distribution_and_stays_in_training():
    own, theirs, generator = (
        with_codes("bpe", src_subword_alpha=0.3),
        BPE(io.StringIO(CODES)),
        random.Random(1),
    )
    random.seed(2)
    ours = Counter(tuple(split(own, "garden", generator)) for _ in range(4000))
    expected = Counter(tuple(theirs.segment_tokens(["garden"], dropout=0.3)) for _ in range(4000))
    assert len(ours) > 4 and all(abs(ours[each] - expected[each]) < 130 for each in ours | expected)
    assert split(own, "garden") == BPE(io.StringIO(CODES)).segment_tokens(["garden"])


def test_bpe_keeps_line_breaks_and_the_end_token_whole():
    own = with_codes("bpe")
    tokens = split(own, f"red{NEWLINE}dog</s>")
    assert NEWLINE in tokens and tokens[-1] == "</s>"
    assert own.restore(tokens[:-1], "tgt") == f"red{NEWLINE}dog"


def test_codes_are_read_however_they_were_saved_and_a_bad_line_is_named(tmp_path):
    path = tmp_path / "codes"
    path.write_bytes(CODES.replace("\n", "\r\n").rstrip().encode("utf-8-sig"))
    assert Merges.load(path).serialized == CODES.encode()
    path.write_text("#version: 0.2\na b\nc d 17\n")
    with pytest.raises(UserError, match="codes:3: BPE codes have two pieces"):
        Merges.load(path)
    with pytest.raises(UserError, match="subword-nmt learn-bpe"):
        Merges.load(tmp_path / "none")


@pytest.mark.parametrize(
    "arguments",
    [
        {"mode": "aggressive", "joiner_annotate": True, "segment_numbers": True},
        {"mode": "conservative", "spacer_annotate": True},
        {"mode": "aggressive", "joiner_annotate": True, "case_markup": True, "soft_case_regions": True},
    ],
)
def test_onmt_tokenize_gives_pyonmttoks_tokens_and_the_text_back(tmp_path, arguments):
    (tmp_path / "codes").write_text(CODES)
    as_text = {key: str(value) for key, value in arguments.items()}  # As a recipe's scalars arrive.
    for written in (as_text, repr(arguments)):
        own = with_codes("onmt_tokenize", src_subword_type="bpe", src_onmttok_kwargs=written)
        tokens = split(own, SENTENCE)
        assert tokens == pyonmttok.Tokenizer(**arguments, bpe_model_path=str(tmp_path / "codes"))(SENTENCE)
        assert own.restore(tokens, "tgt") == SENTENCE


def test_onmt_tokenize_with_sentencepiece_spells_bytes_and_line_breaks_again():
    options = {"model_type": "unigram", "character_coverage": 1.0, "byte_fallback": True, "symbols": []}
    model = train_subword_model(LINES, size=320, **options)
    context = {"subwords": {"src": model, "tgt": model}}
    own = pipeline("onmt_tokenize", context=context, onmt_tokenize={"src_subword_type": "sentencepiece"})
    assert split(own, "red 猫 dog") == model.split("red 猫 dog")
    assert own.restore(split(own, "red 猫 dog"), "tgt") == "red 猫 dog"
    assert NEWLINE in own.restore(split(own, f"red{NEWLINE}dog"), "tgt")


def test_gpt2s_bytes_and_mapped_tokens():
    from tokenizers.pre_tokenizers import ByteLevel

    mapped = [["<|eot|>", "｟eot｠"]]
    own = with_codes("onmt_tokenize", src_subword_type="bpe", gpt2_pretok=True, mapped_tokens=mapped)
    text = f"Größe  猫\tred{NEWLINE}dog"
    ((spelt, _),) = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(
        text.replace(NEWLINE, "\n")
    )
    tokens = split(own, f"{text}<|eot|>")
    assert "".join(tokens[:-1]) == spelt and tokens[-1] == "<|eot|>" == split(own, "a｟eot｠")[-1]
    assert own.restore(tokens, "tgt") == f"{text}<|eot|>"


def test_options_that_pyonmttok_refuses_and_missing_libraries_are_the_users_errors(monkeypatch):
    both = {"mode": "aggressive", "joiner_annotate": True, "spacer_annotate": True}
    with pytest.raises(UserError, match="pyonmttok refuses"):
        pipeline("onmt_tokenize", onmt_tokenize={"src_onmttok_kwargs": both})
    _library_tokenizer.cache_clear()
    for name, library in (("onmt_tokenize", "pyonmttok"), ("normalize", "sacremoses")):
        monkeypatch.setitem(sys.modules, library, None)
        with pytest.raises(UserError, match=f"pip install {library}"):
            pipeline(name)
