import json
import pickle
import sys

import pytest
from transformers import AutoTokenizer

from tests.tokenizers import CHATML, write_tokenizer
from trainkit.data.codec.hf import Framing, HFCodec
from trainkit.errors import UserError
from trainkit.tokenization.hf import HFTokenizer

KINDS = ["bytes", "pieces", "m2m100", "nllb"]
TEXTS = [
    "",
    "hello there",
    "  the  quick\n\nfox's 1234 ",
    "e\u0301 très ﬁve\u00a0six\u3000猫 🙂",
    "<s>the</s> dog <|im_start|>the<|im_end|>\n<|endoftext|> <mask> one",
    "__de__ der eng_Latn the<new> two <new>three",
]


def edit(path, **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(content | changes))


def folder_of(tmp_path, kind, model_type=None, **options):
    folder = tmp_path / "source"
    write_tokenizer(folder, kind)
    edit(folder / "tokenizer_config.json", **options)
    if model_type:
        edit(folder / "config.json", model_type=model_type)
    return folder


def written(tokenizer, folder):
    folder.mkdir()
    tokenizer.write(folder)
    return folder


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_matches_transformers(tokenizer, folder):
    oracle = AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert tokenizer.encode(text) == oracle.encode(text, add_special_tokens=False), text
    assert tokenizer.tokens == oracle.convert_ids_to_tokens(list(range(len(oracle))))
    for name in ("eos", "bos", "unk", "pad"):
        assert getattr(tokenizer, f"{name}_id") == getattr(oracle, f"{name}_token_id"), name
    assert tokenizer.special_ids >= set(oracle.all_special_ids)
    if not tokenizer.languages:
        start = [] if tokenizer.start_id is None else [tokenizer.start_id]
        assert start + tokenizer.encode("the dog") == oracle.encode("the dog")


def assert_matches_before_and_after_writing(folder):
    tokenizer = HFTokenizer.load(folder)
    assert_matches_transformers(tokenizer, folder)
    grown = tokenizer.with_tokens(["<new>"])
    copy = written(grown, folder.parent / "copy")
    assert_matches_transformers(grown, copy)
    if (folder / "config.json").exists():
        (copy / "config.json").write_bytes((folder / "config.json").read_bytes())
        assert_matches_transformers(grown, copy)
    again = HFTokenizer.load(copy)
    assert again.fingerprint == grown.fingerprint != tokenizer.fingerprint
    assert (again.languages, again.special_ids) == (grown.languages, grown.special_ids)
    assert again.chat_template == tokenizer.chat_template


@pytest.mark.parametrize(
    ("kind", "model_type", "options"),
    [
        *((kind, None, {}) for kind in KINDS),
        ("bytes", "llama", {}),
        ("bytes", "gpt2", {"add_prefix_space": True}),
        ("bytes", "gpt2", {"tokenizer_class": None}),
        ("bytes", "qwen2", {}),
        ("bytes", "qwen3", {"tokenizer_class": "Qwen2Tokenizer"}),
        ("bytes", "llama", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("bytes", "llama", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("bytes", None, {"pad_token": "<pad>", "additional_special_tokens": ["<a>", "<|im_start|>"]}),
        ("bytes", None, {"extra_special_tokens": {"image_token": "<image>"}}),
        ("bytes", None, {"split_special_tokens": True}),
        ("pieces", "llama", {"legacy": True}),
        ("pieces", "llama", {"add_prefix_space": False}),
        ("pieces", "llama", {"add_bos_token": False}),
        ("pieces", "mistral", {"legacy": True}),
        ("m2m100", "m2m_100", {"tokenizer_class": None}),
        ("nllb", "m2m_100", {}),
    ],
)
def test_ids_are_those_of_transformers(tmp_path, kind, model_type, options):
    assert_matches_before_and_after_writing(folder_of(tmp_path, kind, model_type, **options))


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_an_older_pipeline_is_rebuilt_only_where_transformers_rebuilds_it(tmp_path, model_type):
    folder = folder_of(tmp_path, "pieces", model_type)
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    edit(folder / "tokenizer.json", pre_tokenizer=None, normalizer={"type": "Sequence", "normalizers": steps})
    assert_matches_before_and_after_writing(folder)


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "PreTrainedTokenizerFast"])
def test_the_table_of_added_tokens_decides_how_they_match(tmp_path, name):
    tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<mask>"]
    table = {317 + i: {"content": token, "special": True, "rstrip": True} for i, token in enumerate(tokens)}
    folder = folder_of(tmp_path, "bytes", tokenizer_class=name, added_tokens_decoder=table)
    edit(folder / "special_tokens_map.json", eos_token="<|endoftext|>")
    assert_matches_before_and_after_writing(folder)


@pytest.mark.parametrize(
    "options",
    [{}, {"tokenizer_class": "Qwen2Tokenizer"}, {"add_bos_token": True, "bos_token": "<|endoftext|>"}],
)
def test_a_vocabulary_and_merges_serve_without_a_tokenizer_json(tmp_path, options):
    folder = folder_of(tmp_path, "bytes", **options)
    pipeline = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").unlink()
    edit(folder / "vocab.json", **pipeline["model"]["vocab"])
    merges = "".join(f"{left} {right}\n" for left, right in pipeline["model"]["merges"])
    (folder / "merges.txt").write_text(f"#version: 0.2\n{merges}")
    edit(
        folder / "added_tokens.json", **{entry["content"]: entry["id"] for entry in pipeline["added_tokens"]}
    )
    edit(folder / "special_tokens_map.json", pad_token={"content": "<|endoftext|>"})
    assert_matches_before_and_after_writing(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_it_outlives_its_files_and_writes_the_same_bytes(tmp_path, kind):
    folder = folder_of(tmp_path, kind, name_or_path=str(tmp_path), vocab_file=str(tmp_path / "vocab"))
    tokenizer = HFTokenizer.load(folder)
    folder.rename(tmp_path / "moved")
    first = contents(written(tokenizer, tmp_path / "first"))
    assert first == contents(written(pickle.loads(pickle.dumps(tokenizer)), tmp_path / "second"))
    edit(tmp_path / "first" / "config.json", format="trainkit")
    assert first == contents(written(HFTokenizer.load(tmp_path / "first"), tmp_path / "third"))
    assert not {"config.json", "generation_config.json"} & set(first)
    assert not any(str(tmp_path).encode() in content for content in first.values())


@pytest.mark.parametrize("kind", KINDS)
def test_the_builders_count_their_tokens_and_repeat_themselves(tmp_path, kind):
    count = write_tokenizer(tmp_path / "a", kind)
    write_tokenizer(tmp_path / "b", kind)
    assert len(HFTokenizer.load(tmp_path / "a").tokens) == count
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.parametrize(("kind", "code"), [("m2m100", "de"), ("nllb", "deu_Latn")])
def test_languages_have_the_ids_of_transformers(tmp_path, kind, code):
    folder = folder_of(tmp_path, kind)
    tokenizer = HFTokenizer.load(folder)
    expected = AutoTokenizer.from_pretrained(folder, src_lang=code).encode("der Hund")
    assert [tokenizer.languages[code], *tokenizer.encode("der Hund"), tokenizer.eos_id] == expected
    assert tokenizer.start_id is None
    assert tokenizer.decode(expected[1:-1], after=[tokenizer.eos_id, expected[0]]) == "der Hund"


def test_saved_truncation_padding_and_dropout_are_switched_off(tmp_path):
    folder = folder_of(tmp_path, "bytes", tokenizer_class="PreTrainedTokenizerFast")
    expected = HFTokenizer.load(folder).encode("the quick brown fox")
    padding = {
        "strategy": {"Fixed": 50},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "!",
    }
    model = json.loads((folder / "tokenizer.json").read_text())["model"] | {"dropout": 1.0}
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    edit(folder / "tokenizer.json", truncation=truncation, padding=padding, model=model)
    assert HFTokenizer.load(folder / "tokenizer.json").encode("the quick brown fox") == expected


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_are_added_once_at_the_next_ids(tmp_path, kind):
    tokenizer = HFTokenizer.load(folder_of(tmp_path, kind))
    count, end = len(tokenizer.tokens), tokenizer.tokens[tokenizer.eos_id]
    grown = tokenizer.with_tokens(["<a>", end, "ﬁancé", "<a>", "café"])
    assert grown.tokens == [*tokenizer.tokens, "<a>", "ﬁancé", "café"]
    assert grown.encode("<a>ﬁancé") == [count, count + 1]
    assert grown.decode([count + 2]) == "café"
    assert grown.with_tokens(["ﬁancé", "<a>"]).fingerprint == grown.fingerprint
    assert len(tokenizer.tokens) == count


@pytest.mark.parametrize("token", ["", "é"])
def test_a_token_cannot_take_the_id_of_a_byte(tmp_path, token):
    with pytest.raises(UserError, match="cannot add the token"):
        HFTokenizer.load(folder_of(tmp_path, "bytes")).with_tokens([token])


def test_a_hole_in_the_ids_stays_a_hole(tmp_path):
    folder = folder_of(tmp_path, "pieces")
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    hole = model["vocab"].pop("<0x00>")
    edit(folder / "tokenizer.json", model=model)
    tokenizer = HFTokenizer.load(folder)
    grown = tokenizer.with_tokens(["<a>"]).with_tokens(["<b>"])
    assert tokenizer.tokens[hole] is None
    assert HFTokenizer.load(written(grown, tmp_path / "copy")).tokens == [
        *tokenizer.tokens,
        "<a>",
        "<b>",
    ]
    assert tokenizer.decode([hole, *tokenizer.encode("the"), 9999, -100]) == "the"


@pytest.mark.parametrize("kind", KINDS)
def test_a_continuation_keeps_its_leading_space(tmp_path, kind):
    tokenizer = HFTokenizer.load(folder_of(tmp_path, kind))
    prompt, whole = tokenizer.encode("the quick"), tokenizer.encode("the quick brown fox , yes")
    assert tokenizer.decode(whole) == "the quick brown fox , yes"
    end = tokenizer.tokens[tokenizer.eos_id]
    assert tokenizer.decode([*whole[len(prompt) :], tokenizer.eos_id], prompt) == f" brown fox , yes{end}"


@pytest.mark.parametrize("kind", ["bytes", "m2m100"])
@pytest.mark.parametrize("cleans", [False, True])
def test_spaces_are_cleaned_up_where_transformers_does(tmp_path, kind, cleans):
    folder = folder_of(tmp_path, kind, clean_up_tokenization_spaces=cleans)
    ours, theirs = HFTokenizer.load(folder), AutoTokenizer.from_pretrained(folder)
    ids = ours.encode("the dog , the man .")
    assert ours.cleaned_up(ours.decode(ids)) == theirs.decode(ids)
    assert (" ." in theirs.decode(ids)) == (kind == "bytes" or not cleans)


def test_offsets_count_characters_and_keep_spaces(tmp_path):
    text = "猫 the dog"
    _, offsets = HFTokenizer.load(folder_of(tmp_path, "bytes")).encode_with_offsets(text)
    assert [text[start:end] for start, end in offsets[:4]] == ["猫", "猫", "猫", " the"]


def test_templates_come_from_the_older_key_and_survive_writing(tmp_path):
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    folder = folder_of(tmp_path, "bytes", chat_template=named)
    assert HFTokenizer.load(folder).chat_templates == {"default": CHATML}
    (folder / "chat_template.jinja").unlink()
    tokenizer = HFTokenizer.load(folder)
    copy = written(tokenizer, tmp_path / "copy")
    expected = {"default": "a", "tool_use": "b"}
    assert AutoTokenizer.from_pretrained(copy).chat_template == expected
    assert HFTokenizer.load(copy).chat_templates == expected
    assert tokenizer.with_template("c").chat_templates == {"default": "c"}
    assert tokenizer.with_template("c").fingerprint == tokenizer.fingerprint
    tokenizer.with_template(None).write(copy)
    assert HFTokenizer.load(copy).chat_templates == {}


def test_the_fingerprint_follows_the_merges_and_the_pipeline(tmp_path):
    folder = folder_of(tmp_path, "bytes")
    fingerprints = {HFTokenizer.load(folder).fingerprint}
    edit(folder / "tokenizer_config.json", add_prefix_space=True)
    fingerprints.add(HFTokenizer.load(folder).fingerprint)
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    edit(folder / "tokenizer.json", model=model | {"merges": model["merges"][:-1]})
    fingerprints.add(HFTokenizer.load(folder).fingerprint)
    assert len(fingerprints) == 3


def test_a_tokenizer_json_alone_needs_one_usual_end_token(tmp_path):
    folder = folder_of(tmp_path, "pieces")
    (folder / "tokenizer_config.json").unlink()
    assert HFTokenizer.load(folder / "tokenizer.json").eos_id == 2
    edit(folder / "tokenizer.json", added_tokens=[])
    with pytest.raises(UserError, match="eos_token"):
        HFTokenizer.load(folder / "tokenizer.json")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer.json.*save_pretrained"),
        ("tokenizer.json", "version https://", "tokenizer.json:1: is not JSON"),
        ("tokenizer.json", "{}", "is not a valid tokenizer"),
        ("tokenizer.json", '{"model": {"vocab": {}, "merges": ["a b"]}}', "is not a valid tokenizer"),
        ("tokenizer_config.json", "[]", "must hold a JSON object"),
        ("added_tokens.json", '{"<a>": 900}', "'<a>' is listed with id 900"),
    ],
)
def test_broken_files_are_refused(tmp_path, name, content, message):
    folder = folder_of(tmp_path, "pieces")
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(UserError, match=message):
        HFTokenizer.load(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_only_a_first_opening_needs_transformers(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = folder_of(tmp_path, kind)
    first = HFTokenizer.load(folder)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert HFTokenizer.load(folder).fingerprint == first.fingerprint
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    edit(written(first, tmp_path / "saved") / "config.json", format="trainkit")
    assert HFTokenizer.load(tmp_path / "saved").fingerprint == first.fingerprint


@pytest.mark.parametrize(
    ("kind", "model_type", "digest"),
    [
        ("bytes", "gpt2", "9f11143e19f024cf"),
        ("bytes", "qwen2", "6089de1f7edeca6c"),
        ("pieces", "llama", "56e808f6588f869e"),
        ("pieces", "mistral", "ef11a6a19460c1af"),
    ],
)
def test_a_fingerprint_is_the_one_that_saved_runs_hold(tmp_path, kind, model_type, digest):
    assert HFTokenizer.load(folder_of(tmp_path, kind, model_type)).fingerprint.startswith(digest)


def test_remote_code_beside_a_tokenizer_json_is_not_run(tmp_path):
    folder = folder_of(tmp_path, "bytes", "llama")
    expected = HFTokenizer.load(folder).encode("the dog")
    (folder / "code.py").write_text("raise SystemExit")
    remote = {"AutoTokenizer": ["code.Remote", None]}
    edit(folder / "tokenizer_config.json", tokenizer_class="Remote", auto_map=remote)
    assert HFTokenizer.load(folder).encode("the dog") == expected


def test_a_class_that_ignores_the_vocabulary_files_is_refused(tmp_path):
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    edit(tmp_path / "vocab.json", a=0, b=1, ab=2)
    (tmp_path / "merges.txt").write_text("a b\n")
    with pytest.raises(UserError, match="does not read"):
        HFTokenizer.load(tmp_path)


def test_remote_code_is_refused(tmp_path):
    edit(tmp_path / "tokenizer_config.json", auto_map={"AutoTokenizer": ["code.Tokenizer", None]})
    with pytest.raises(UserError, match="remote code"):
        HFTokenizer.load(tmp_path)


def test_m2m100_languages_out_of_order_are_refused(tmp_path):
    with pytest.raises(UserError, match="language token __af__"):
        HFTokenizer.load(folder_of(tmp_path, "m2m100", additional_special_tokens=["__en__"]))


def test_an_unknown_token_past_the_embedding_s_rows_is_none(tmp_path):
    tokenizer = HFTokenizer.load(folder_of(tmp_path, "bytes", unk_token="<unknown>"))
    codec = HFCodec.of(
        tokenizer, tokenizer.unk_id, Framing((tokenizer.eos_id,), None, None, False), translates=False
    )
    assert codec.output_vocabulary.unknown_id is None
