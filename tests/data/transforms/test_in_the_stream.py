import json
from collections import Counter

import pytest

import trainkit
from tests.data.transforms.support import BPE, ONMT, one_pass, write_codes
from tests.support import LANGUAGE_MODEL, RUNNING_TEXT, SUBWORDS, write_lines
from trainkit.errors import UserError
from trainkit.readers.words import NEWLINE

DROPOUT = "src_subword_alpha: 0.3, tgt_subword_alpha: 0.3"
MARKED = (
    *LANGUAGE_MODEL,
    "transforms=[insert_mask_before_placeholder, filtertoolong]",
    "transforms_configs.insert_mask_before_placeholder.response_patterns=['A:', 'Reply:']",
)
RANDOM = {
    "uppercase": ("transforms=[uppercase]", "transforms_configs.uppercase.upper_corpus_ratio=0.5"),
    "switchout": ("transforms=[switchout]",),
    "tokendrop": ("transforms=[tokendrop]",),
    "tokenmask": ("transforms=[tokenmask]",),
    "bpe": (*BPE, f"transforms_configs.bpe={{{DROPOUT}}}"),
    "onmt with bpe": (*ONMT, f"transforms_configs.onmt_tokenize={{{DROPOUT}}}"),
    "onmt with sentencepiece": (
        "transforms=[onmt_tokenize]",
        "transforms_configs.onmt_tokenize={src_subword_type: sentencepiece, src_subword_model: pieces.model,"
        " src_subword_nbest: -1, src_subword_alpha: 0.1}",
    ),
}


@pytest.mark.parametrize("name", RANDOM)
def test_a_random_transform_draws_alike_in_another_process_and_anew_in_each_epoch(project, name):
    write_codes(project)
    if "sentencepiece" in name:
        trainkit.build_vocab(
            project.recipe_file,
            [*SUBWORDS, "transforms_configs.sentencepiece.src_subword_model=pieces.model"],
        )
    here, _ = one_pass(project, *RANDOM[name])
    assert one_pass(project, *RANDOM[name], "training.num_workers=1", "training.bucket_size=90")[0] == here
    assert one_pass(project, *RANDOM[name], "seed=8")[0] != here
    second = one_pass(project, *RANDOM[name], "training.epochs=2")[0] - here
    assert second.total() == here.total() and second != here
    tokens = Counter(token for pair in here.elements() for side in pair for token in side.split())
    assert tokens["<unk>"] < 0.01 * tokens.total()


def test_each_filter_has_its_own_count_in_the_stream_and_in_the_preview(project):
    pairs = [
        ("small dog", "kleiner Hund"),
        ("dog", "Hund"),
        ("same words", "same words"),
        ("one two three", "ein Drei"),
    ]
    project.write_pairs("train", [*pairs, pairs[1]])
    keys = (
        "transforms=[clean, filtertooshort, filtertoolong]",
        "transforms_configs={filtertooshort: {src_seq_length: 2, tgt_seq_length: 1}}",
        "transforms_configs.filtertoolong.src_seq_length=2",
    )
    counts = {"main": {"clean.src_eq_tgt": 1, "filtertooshort": 2, "filtertoolong": 1}}
    assert one_pass(project, *keys) == ({("small dog", "kleiner Hund </s>"): 1}, counts)
    assert trainkit.preview(project.recipe_file, keys)["dropped"] == counts


def test_each_corpus_has_its_own_affixes_and_no_size_limit_cuts_them(project):
    project.write_pairs("train", [("a a b", "c c d")] * 2)
    project.write_pairs("other", [("a", "c")])
    keys = (
        "transforms=[prefix, suffix]",
        "data.main.src_prefix=<1>",
        "data.other={path_src: other.src, path_tgt: other.tgt, src_prefix: <2>, tgt_suffix: <end>}",
        "src_vocab_size=7",
    )
    assert one_pass(project, *keys)[0] == {("<1> a a <unk>", "c c d </s>"): 2, ("<2> a", "c <end> </s>"): 1}


def test_running_text_is_transformed_line_by_line(project):
    write_lines(project.folder / "train.src", ["„a“", "", "b"])
    examples, _ = one_pass(project, *RUNNING_TEXT, "transforms=[normalize, prefix]", "data.main.src_prefix=>")
    assert Counter(" ".join(labels for _, labels in examples).split()) == {
        ">": 2,
        '"a"': 1,
        "b": 1,
        NEWLINE: 2,
        "</s>": 1,
    }


def test_a_language_model_may_do_without_a_start_token(project):
    write_lines(project.folder / "train.src", ["a b c"])
    project.recipe_file.write_text(project.recipe_file.read_text() + "decoder_start_token: ''\n")
    assert one_pass(project, *LANGUAGE_MODEL)[0] == {("", "b c </s>"): 1}
    with pytest.raises(UserError, match="a translation must start somewhere"):
        project.recipe()


def test_only_what_follows_the_last_response_pattern_is_trained(project, caplog):
    write_lines(
        project.folder / "train.src", ["Q: x A: y z", "x Reply:y", "x A: y Q: x Reply: z", "x y", "x A:"]
    )
    limit = "transforms_configs.filtertoolong.src_seq_length=7"
    examples, dropped = one_pass(project, *MARKED, limit, "training.zero_out_prompt_loss=true")
    assert {labels for _, labels in examples} == {
        "_ _ _ y z </s>",
        "_ _ y </s>",
        "_ _ _ _ _ _ z </s>",
        "_ _ </s>",
    }
    assert dropped == {"main": {"no_response": 1}}
    assert "train.src:4: this example, and any like it, is dropped, as it matches none" in caplog.text
    assert one_pass(project, *MARKED) == one_pass(project, *LANGUAGE_MODEL)
    assert "has no effect without training.zero_out_prompt_loss" in caplog.text


def test_a_published_tokenizer_takes_transforms_too(tuning, caplog):
    write_lines(tuning.folder / "lines.txt", ["„Q“ A: yes"])

    def preview(corpus, *keys):
        return trainkit.preview(tuning.recipe_file, ["data=", f"data={{main: {corpus}}}", *keys])["examples"][
            0
        ]

    marked = (
        "transforms=[normalize, insert_mask_before_placeholder]",
        MARKED[-1],
        "training.zero_out_prompt_loss=true",
    )
    prompt, reply = preview("{path_src: lines.txt}", *marked)["segments"]
    assert prompt["text"].endswith('"Q" A:') and reply["text"].strip().startswith("yes") and reply["trained"]
    assert "<0x22>" in preview("{path_txt: lines.txt}", "transforms=[normalize]")["target"]
    with pytest.raises(UserError, match=r"brings in the token <mask>.*added_tokens"):
        preview("{path_src: lines.txt}", "transforms=[tokenmask]")
    write_lines(tuning.folder / "chats.jsonl", [json.dumps({"prompt": "a", "response": "b"})])
    preview("{path: chats.jsonl}", "transforms=[normalize]")
    assert "normalize has no effect on what goes through the chat template" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            ["transforms=[sentencepiece, normalize]"],
            "normalize works on text, so list it before sentencepiece",
        ),
        (["transforms=[switchout, characters]"], "list it after characters"),
        (["transforms=[bpe]"], r"bpe\.src_subword_model: is missing"),
        (["transforms=[uppercas]"], "did you mean `uppercase`"),
        (["transforms_configs.clean.langid=[en]"], "an eole option that trainkit does not offer"),
        (["transforms_configs.prefx.src_prefix=a"], "did you mean `prefix`"),
        (["data.main.scripts_ok=[Latn, Klingonish]"], "must be a Unicode script"),
        ([*BPE, "transforms_configs.bpe.src_subword_alpha=2"], "at most 1"),
        (["transforms_configs.onmt_tokenize.src_onmttok_kwargs={joiner_anotate: true}"], "`joiner_annotate`"),
    ],
)
def test_a_wrong_list_or_option_is_refused(project, keys, message):
    with pytest.raises(UserError, match=message):
        project.recipe(*keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["data.main.src_prefix=a"], "src_prefix: has no effect without the prefix transform"),
        (["data.main.same_char=false"], "same_char: has no effect without the clean transform"),
        (["transforms=[suffix]"], "suffix has no effect: no corpus has"),
        (["transforms_configs.clean.same_char=false"], "clean: has no effect: no corpus lists"),
        ([*BPE, "transforms_configs.bpe.src_subword_nbest=4"], "nbest: has no effect on BPE codes"),
        (["transforms=[onmt_tokenize]"], "makes each line one token"),
    ],
)
def test_an_idle_option_gets_a_notice(project, caplog, keys, message):
    project.recipe(*keys)
    assert message in caplog.text
