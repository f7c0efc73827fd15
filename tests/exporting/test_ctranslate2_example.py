"""The example.py of a CTranslate2 export writes the lines that `predict` does."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trainkit
from tests.exporting.multilingual import FRENCH, LEARNING, ODD_LINES, bpe_codes, two_languages
from tests.merging.support import edit_json
from tests.support import LANGUAGE_MODEL, SUBWORDS, WORDS
from tests.tuning import write_published
from trainkit.formats.opening import open_model

pytestmark = pytest.mark.slow

SIZES = SUBWORDS[1:]
# An entry of None makes an import fail, as where the package is not installed.
ALONE = (
    "import runpy, sys; sys.modules.update(torch=None, trainkit=None, transformers=None);"
    " runpy.run_path('out/example.py', run_name='__main__')"
)


def run_example(lines, *flags):
    command = [sys.executable, "-c", ALONE, *flags]
    return subprocess.run(command, input="\n".join(lines), capture_output=True, encoding="utf-8")


def assert_same_lines(name, lines, **choices):
    folder = trainkit.export(name, "out", format="ctranslate2", force=True)
    choices |= {"beam_size": 1, "max_length": 6}
    model = runpy.run_path(str(folder / "example.py"))["Model"](folder, **choices)
    ours = list(trainkit.predict(name, lines, split_sentences=False, **choices))
    assert model(lines) == ours and any(ours)
    return model


@pytest.mark.parametrize("key", ["src_prefix", "tgt_prefix"])
def test_a_multilingual_model_writes_the_language_of_its_tag(project, key):
    project.train(*LEARNING, *SIZES, "transforms=[sentencepiece, prefix]", *two_languages(project, key))
    trainkit.export("run", "out", format="ctranslate2")
    lines, flag = [*project.lines("valid.src"), ""], f"--{key.replace('_', '-')}"
    for words, choice in ((WORDS, {}), (FRENCH, {key: "<2fr>"})):
        written = run_example([*lines, ""], "--beam-size=1", *[f"{flag}=<2fr>"] * bool(choice)).stdout
        assert written.splitlines() == list(trainkit.predict("run", lines, beam_size=1, **choice))
        assert sum(each in words.values() for each in written.split()) > 0.8 * len(written.split()) > 0
    failed = run_example(lines, f"{flag}=<2it>")
    assert failed.returncode == 2 and "no token <2it>" in failed.stderr


def test_a_tag_with_no_default_must_be_chosen(project):
    tags = [each for each in two_languages(project, "src_prefix") if "valid" not in each]
    project.train("transforms=[prefix]", *tags, "data.valid=")
    trainkit.export("run", "out", format="ctranslate2")
    assert "needs --src-prefix, as one of: '<2de>', '<2fr>'" in run_example(["red dog"]).stderr


@pytest.mark.parametrize(
    "transforms",
    [
        "prefix, suffix",
        "characters, prefix, suffix",
        "normalize, prefix, suffix, sentencepiece",
        "bpe, suffix, prefix",
        "onmt_tokenize, prefix, suffix",
    ],
)
def test_each_tokenizer_and_transform_is_applied(project, transforms):
    codes, keys = f"src_subword_model: {bpe_codes(project)}", []
    if "sentencepiece" in transforms:
        keys = ["transforms_configs.sentencepiece.user_defined_symbols=[<2de>, <2fr>]"]
    if "bpe" in transforms:
        keys = [f"transforms_configs.bpe={{{codes}}}"]
    if "onmt" in transforms:
        rules = "src_onmttok_kwargs: {mode: aggressive, joiner_annotate: true, case_markup: true}"
        keys = [f"transforms_configs.onmt_tokenize={{{codes}, src_subword_type: bpe, {rules}}}"]
    tags = two_languages(project, "src_prefix", "src_suffix", "tgt_prefix", "tgt_suffix")
    project.train(f"transforms=[{transforms}]", *SIZES, *tags, *keys)
    lines, codec = [*ODD_LINES, "„red“ dog …"], open_model("run").description.codec
    model, pipeline = assert_same_lines("run", lines), codec.pipeline()
    for line in lines:
        source, target = pipeline.apply({"src": line, "tgt": line}).tokens.values()
        assert model.encode(line) == source
        assert model.decode(target) == pipeline.restore(target, "tgt")


@pytest.mark.parametrize(
    ("family", "kind", "choices"),
    [
        ("m2m_100", "nllb", {"src_lang": "eng_Latn", "tgt_lang": "deu_Latn"}),
        ("m2m_100", "m2m100", {"src_lang": "en", "tgt_lang": "fr"}),
        ("mbart", "mbart", {"src_lang": "en_XX", "tgt_lang": "de_DE"}),
        ("mbart", "mbart50", {"src_lang": "en_XX", "tgt_lang": "de_DE"}),
        ("marian", "marian", {"src_prefix": ">>deu<<"}),
        ("bart", "bart", {}),
        ("llama", "pieces", {}),
        ("gpt2", "bytes", {}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_published_model_gets_its_languages_or_its_chat_template(project, family, kind, choices):
    write_published(Path("model"), family, tokenizer=kind, **{"pad_token_id": 1} if "bart" in family else {})
    codec = open_model("model").description.codec
    if family == "gpt2":
        Path("model/chat_template.jinja").unlink()
    # A random model would only repeat its first input.
    tokens = enumerate(codec.output_vocabulary.tokens)
    others = [[at] for at, each in tokens if not each.lstrip("▁").isalpha()]
    edit_json("model/generation_config.json", bad_words_ids=others, no_repeat_ngram_size=1)
    assert_same_lines("model", ["the lazy dog jumps", "a fox"], **choices)


def test_a_language_model_continues_a_line(project):
    project.train(*SUBWORDS, *LANGUAGE_MODEL)
    assert_same_lines("run", ["red dog", "small", ""])


def test_a_transform_that_it_lacks_stops_it_until_the_user_takes_that_over(project, caplog):
    project.train("training.train_steps=1")
    shutil.copytree("run/step_1/model", "model")
    edit_json("model/config.json", transforms=["insert_mask_before_placeholder"])
    trainkit.export("model", "out", format="ctranslate2")
    assert "--skip-transforms" in caplog.text
    assert "cannot apply insert_mask_before_placeholder" in run_example(["red"]).stderr
    assert run_example(["red"], "--skip-transforms", "--max-length=3").returncode == 0
