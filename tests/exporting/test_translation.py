"""A from-scratch translation model in transformers: its tokenizer, its tags, its settings and its card."""

import re
from itertools import takewhile
from pathlib import Path

import pytest
import sentencepiece
import transformers

import trainkit
from tests.exporting.multilingual import FRENCH, LEARNING, ODD_LINES, bpe_codes, two_languages
from tests.merging.support import assert_refused, json_of
from tests.support import SUBWORDS
from tests.tokenizers import write_tokenizer
from trainkit.config.sections.inference import InferenceConfig
from trainkit.formats.opening import open_model
from trainkit.readers.words import NEWLINE

pytestmark = pytest.mark.slow

UNTRAINED = "training.train_steps=1"
SHARED = ("share_vocab=true", "model={share_embeddings: true, share_decoder_embeddings: true}")
SIZES = SUBWORDS[1:]
OPTIONS = "transforms_configs.sentencepiece"
BYTES = ("src_vocab_size=330", "tgt_vocab_size=330", f"{OPTIONS}.byte_fallback=true")


def translated(folder, lines, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    outputs = model.generate(**tokenizer(lines, return_tensors="pt", padding=True), **options)
    return tokenizer.batch_decode(outputs, skip_special_tokens=True)


def our_ids(line, **choices):
    codec = open_model("run").description.codec.settled(InferenceConfig(**choices))
    return codec.framed_source(codec.encode_input(line, codec.pipeline()), None, 999)


def assert_same_text_handling(project):
    """Sources get the same ids, and the ids of a target give the same line."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(trainkit.export("run", "out"))
    tokenizer.save_pretrained("again")
    codec = open_model("run").description.codec
    lines, pipeline, size = [*project.lines("valid.src"), *ODD_LINES], codec.pipeline(), codec.sizes[0]
    if codec.tokenizer_name == "bpe":  # A known limit: merges cannot make the end token.
        lines = [each.replace("</s>", "") for each in lines]
    source, target = codec.vocabularies.values()
    for each in (tokenizer, transformers.AutoTokenizer.from_pretrained("again")):
        # A piece that the vocabulary lacks has a row of its own, which is a copy of the unknown token's.
        found = [[at if at < size else source.unknown_id for at in ids] for ids in each(lines).input_ids]
        assert found == [our_ids(line) for line in lines]
    tokens = list(dict.fromkeys([*source.tokens, *target.tokens]))
    for line in [*project.lines("valid.tgt"), *ODD_LINES[:3], ODD_LINES[5]]:
        ids = target.ids_of(pipeline.apply({"tgt": line}).tokens["tgt"])
        text = tokenizer.decode(
            [tokens.index(each) for each in target.tokens_of(ids)], skip_special_tokens=True
        )
        assert text.replace("\n", NEWLINE).replace("\r", NEWLINE) == codec.decode_output(ids, pipeline)
    return tokenizer


@pytest.mark.parametrize(
    "keys",
    [
        (),
        ("transforms=[characters]",),
        SUBWORDS,
        (*SUBWORDS, *SHARED, *BYTES),
        (*SUBWORDS, f"{OPTIONS}.model_type=bpe"),
        (*SUBWORDS, *BYTES, f"{OPTIONS}={{model_type: bpe, user_defined_symbols: [<2fr>, og]}}"),
        (*SUBWORDS, f"{OPTIONS}={{model_type: char}}", "vocab_size_multiple=32"),
    ],
    ids=["words", "characters", "unigram", "bytes", "bpe", "symbols", "char"],
)
def test_each_tokenizer_gives_our_ids_and_our_text(project, keys):
    project.train(UNTRAINED, *keys)
    assert_same_text_handling(project)


@pytest.mark.parametrize("shares", [(), SHARED], ids=["separate", "shared"])
def test_bpe_codes(project, shares):
    codes = f"transforms_configs.bpe.src_subword_model={bpe_codes(project)}"
    project.train(UNTRAINED, "transforms=[bpe]", codes, *shares)
    assert_same_text_handling(project)


def test_a_supplied_model_that_normalizes_with_a_vocabulary_that_lacks_pieces(project):
    sentencepiece.SentencePieceTrainer.train(
        input="train.src,train.tgt",
        model_prefix="own",
        vocab_size=50,
        user_defined_symbols="｟x｠",
        minloglevel=2,
    )
    Path("counts").write_text("".join(Path("own.vocab").read_text("utf-8").splitlines(True)[3:-6]), "utf-8")
    keys = (f"{OPTIONS}.src_subword_model=own.model", "src_vocab=counts", "transforms=[sentencepiece]")
    project.train(UNTRAINED, *SHARED, *keys)
    assert assert_same_text_handling(project)("red｟x｠dog").input_ids == our_ids("red｟x｠dog")


@pytest.mark.parametrize(
    "transforms",
    [
        "prefix, suffix",
        "characters, prefix, suffix",
        "sentencepiece, suffix, prefix",
        "prefix, suffix, sentencepiece",
    ],
)
def test_a_text_gets_the_default_tags_unless_it_has_its_own(project, transforms):
    target = () if transforms.endswith("sentencepiece") else ("tgt_prefix",)
    tags = two_languages(project, "src_prefix", "src_suffix", "tgt_suffix", *target)
    project.train(UNTRAINED, f"transforms=[{transforms}]", *SIZES, *tags)
    tokenizer = assert_same_text_handling(project)
    assert tokenizer("<2fr> red dog").input_ids == our_ids("red dog", src_prefix="<2fr>")
    assert tokenizer("red dog <2fr>").input_ids == our_ids("red dog", src_suffix="<2fr>")


@pytest.mark.parametrize(
    ("key", "keys"),
    [("src_prefix", (*SHARED, "model.norm_position=post")), ("tgt_prefix", ())],
    ids=["marian", "default"],
)
def test_greedy_lines_in_both_languages_and_the_card_s_snippet(project, capsys, key, keys):
    project.train(
        *LEARNING, *SIZES, "transforms=[sentencepiece, prefix]", *two_languages(project, key), *keys
    )
    lines, out = project.lines("valid.src"), trainkit.export("run", "out")
    german, french = (
        list(trainkit.predict("run", lines, beam_size=1, max_length=30, **choice))
        for choice in ({}, {key: "<2fr>"})
    )
    in_french = [sum(word in FRENCH.values() for word in " ".join(each).split()) for each in (german, french)]
    assert in_french[0] < in_french[1]
    search = {"num_beams": 1, "max_length": 31 + (key == "tgt_prefix")}
    assert translated(out, lines, **search) == german
    if key == "src_prefix":
        assert translated(out, [f"<2fr> {each}" for each in lines], **search) == french
    else:
        tag = transformers.AutoTokenizer.from_pretrained(out).convert_tokens_to_ids("<2fr>")
        assert translated(out, lines, forced_bos_token_id=tag, **search) == french

    card = (out / "README.md").read_text("utf-8")
    capsys.readouterr()
    exec(re.search("```python\n(.*?)```", card, re.DOTALL)[1].replace("A dog runs.", "red dog"), {})
    assert capsys.readouterr().out == f"{list(trainkit.predict('run', ['red dog']))}\n"
    assert "`<2fr>`" in card and str(project.folder) not in card


def test_a_merge_keeps_its_tags_without_a_recipe(project):
    steps = "training={train_steps: 2, save_checkpoint_steps: 1}"
    project.train(steps, *SIZES, "transforms=[sentencepiece, prefix]", *two_languages(project, "src_prefix"))
    trainkit.merge(["run/step_1", "run/step_2"], "mean")
    tokenizer = transformers.AutoTokenizer.from_pretrained(trainkit.export("mean", "out"))
    assert tokenizer("<2fr> red dog").input_ids == our_ids("red dog", src_prefix="<2fr>")


def test_a_tag_with_no_default_is_asked_for(project, caplog):
    tags = [each for each in two_languages(project, "src_prefix") if "valid" not in each]
    project.train(UNTRAINED, *SIZES, "transforms=[sentencepiece, prefix]", *tags, "data.valid=")
    tokenizer = transformers.AutoTokenizer.from_pretrained(trainkit.export("run", "out"))
    assert "start each text with <2de> or <2fr>" in caplog.text
    assert tokenizer("<2fr> red dog").input_ids == our_ids("red dog", src_prefix="<2fr>")


def test_the_generation_settings_are_the_model_s(project, caplog):
    rules = (
        "min_length: 4, max_length: 9, block_ngram_repeat: 2, repetition_penalty: 1.3, ban_unk_token: true"
    )
    project.train(f"inference={{beam_size: 1, {rules}}}")
    lines = project.lines("valid.src")
    assert translated(trainkit.export("run", "out"), lines) == list(trainkit.predict("run", lines))
    project.train(UNTRAINED, "inference={alpha: 0.6, max_length_ratio: 2}", run="beams")
    settings = json_of(trainkit.export("beams", "out", force=True) / "generation_config.json")
    assert (settings["num_beams"], settings["length_penalty"]) == (5, 0.6)
    assert "does without these inference settings of the model: max_length_ratio" in caplog.text


@pytest.mark.parametrize("kind", ["bytes", "bart", "marian", "nllb", "m2m100"])
def test_a_published_tokenizer_frames_a_source_as_training_did(project, kind):
    write_tokenizer(project.folder / "tokenizer", kind)
    codes = {"nllb": ("eng_Latn", "deu_Latn"), "m2m100": ("en", "de")}.get(kind, ())
    languages = [
        f"{section}.{key}={code}"
        for section in ("data.main", "data.valid", "inference")
        for key, code in zip(("src_lang", "tgt_lang"), codes, strict=False)
    ]
    named = "transforms_configs.huggingface_tokenize.path=tokenizer"
    project.train(
        "transforms=[huggingface_tokenize]", named, *languages, "inference={beam_size: 1, max_length: 5}"
    )
    lines, out = project.lines("valid.src")[:6], trainkit.export("run", "out")
    codec, tokenizer = open_model("run").description.codec, transformers.AutoTokenizer.from_pretrained(out)
    ids = codec.encode_input("red dog", codec.pipeline())
    assert tokenizer("red dog").input_ids == codec.framed_source(ids, codes[0] if codes else None, 99)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(out)
    outputs = model.generate(**tokenizer(lines, return_tensors="pt", padding=True)).tolist()
    opening, pipeline = codec.opening(codes[1] if codes else None), codec.pipeline()
    assert all(each[: len(opening)] == opening for each in outputs)
    written = (takewhile(codec.end_id.__ne__, each[len(opening) :]) for each in outputs)
    assert [codec.decode_output([*each], pipeline) for each in written] == [*trainkit.predict("run", lines)]


def test_what_the_tokenizer_cannot_do_is_refused_beside_the_shape(project):
    keys = (*two_languages(project, "tgt_prefix"), "model.position_encoding_type=Rotary")
    project.train(UNTRAINED, *SIZES, "transforms=[normalize, prefix, sentencepiece]", *keys)
    named = r"Rotary.*\n  the transform normalize.*\n  tgt_prefix: <2de> is \d tokens"
    assert_refused(named, trainkit.export, "run", "out")


def test_force_replaces_the_export_s_card_and_no_other(project):
    project.train(UNTRAINED)
    for format in ("hf", "ctranslate2", "hf"):
        trainkit.export("run", "out", format=format, force=True)
    Path("out/README.md").write_text("mine")
    with pytest.raises(trainkit.UserError, match="holds README"):
        trainkit.export("run", "out", force=True)
