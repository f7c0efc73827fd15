"""`trainkit chat`, streamed text, and `predict`'s rows."""

import io
import json
from random import Random

import pytest

import trainkit
from tests.support import write_lines
from tests.tuning import write_published, write_rows
from trainkit.api.models import decoding_config, load_model
from trainkit.cli.main import run
from trainkit.errors import UserError
from trainkit.formats.opening import open_model
from trainkit.generation.predictor import Predictor
from trainkit.generation.request import Completion, Delta
from trainkit.generation.text_stream import TextStream
from trainkit.readers.words import NEWLINE

GREEDY = {"max_length": 7, "temperature": 0, "device": "cpu"}


def predicted(model, prompt, **options):
    return next(trainkit.predict(model, [prompt], **GREEDY, **options)).replace(NEWLINE, "\n")


def test_a_conversation_keeps_its_history_until_it_is_cleared(published, monkeypatch, capfd):
    typed = b"\xef\xbb\xbfone\r\n\ntwo\\\nlines\n/clear\none\n/exit\nnever\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed)))
    assert (
        run(["chat", str(published), "--max-length=7", "--temperature=0", "--system-prompt=Be brief."]) == 0
    )
    first = predicted(published, "one", system_prompt="Be brief.")
    turns = zip(("user", "assistant", "user"), ("one", first, "two\nlines"), strict=True)
    second = predicted(
        published, [{"role": role, "content": text} for role, text in turns], system_prompt="Be brief."
    )
    assert capfd.readouterr().out == f"{first}\n{second}\n{first}\n"


def test_the_oldest_turns_give_way_and_an_overlong_one_is_not_kept(published, caplog):
    chat = trainkit.Chat(published, **GREEDY)
    words = "word " * chat._predictor.most_tokens
    chat.messages = [{"role": "user", "content": words}, {"role": "assistant", "content": "yes"}]
    assert "".join(chat.reply("one")) == predicted(published, "one") and "no longer fit" in caplog.text
    with pytest.raises(UserError, match="shorten it"):
        list(chat.reply(words))
    assert len(chat.messages) == 4


def test_what_a_chat_cannot_use_is_refused(published, trained):
    with pytest.raises(UserError, match="beam_size has no effect in a chat"):
        trainkit.Chat(published, beam_size=4)
    with pytest.raises(UserError, match="has no chat template"):
        trainkit.Chat(trained.run)


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("tokenizer", ["bytes", "pieces"])
def test_streamed_pieces_join_to_the_whole_text(tmp_path, tokenizer, chat):
    write_published(tmp_path, "llama", tokenizer=tokenizer)
    stored, random = open_model(tmp_path), Random(0)
    description = stored.description
    predictor = Predictor(
        load_model(stored, "cpu"), description, decoding_config(description, {"chat": chat})
    )
    request = predictor.request_for("the dog", "it")
    for _ in range(40):
        text = "".join(random.choices(["the", " dog", "  ", "\n", "\r\n", "é", "日本", "🙂", " ."], k=30))
        tokens = description.codec.tokenizer.encode(text)
        stream, last = TextStream(predictor, request), Completion(tokens, [], 0, "length")
        pieces = [
            stream.add(Delta(0, [each], [0], last if at == len(tokens) else None))
            for at, each in enumerate(tokens, 1)
        ]
        assert "".join(pieces) == predictor.text_of(tokens, request).replace(NEWLINE, "\n")
        assert sum(map(bool, pieces)) > 5


def test_a_jsonl_output_has_each_rows_other_columns(published, tmp_path):
    rows = [
        {"id": 7, "prompt": "one", "score": 0.5, "tags": ["é"]},
        {"id": 8, "prompt": "two", "score": None},
    ]
    table, lines = write_rows(tmp_path / "in.jsonl", rows), write_lines(tmp_path / "in.txt", ["one"])

    def written(source, *flags):
        output = tmp_path / "out.jsonl"
        command = ["predict", published, "--src", source, "-o", output, "--force", "--max-length=7", *flags]
        assert run(list(map(str, command))) == 0
        return list(map(json.loads, output.read_text("utf-8").splitlines()))

    text, score = predicted(published, "one", with_score=True).rsplit("\t", 1)
    ours = {"text": text, "score": pytest.approx(float(score), abs=1e-4), "finish_reason": "length"}
    assert written(table, "--temperature=0")[0] == {
        "id": 7,
        "prompt": "one",
        "input_score": 0.5,
        "tags": ["é"],
        **ours,
    }
    assert written(lines, "--temperature=0") == [{"input": "one", **ours}]
    assert [each["id"] for each in written(table, "--top-k=5", "--n-best=2")] == [7, 7, 8, 8]


def test_a_spreadsheets_last_empty_rows_get_no_output(published, tmp_path):
    table = write_lines(tmp_path / "in.csv", ["id,prompt", "1,one", ",", "3,two", ",", ","])
    assert len(list(trainkit.predict(published, table, **GREEDY))) == 3


@pytest.mark.parametrize(
    ("flags", "strategy"),
    [({"temperature": "1"}, "sample"), ({"top_k": "0"}, "greedy"), ({"top_p": "0.0"}, "greedy")],
)
def test_a_flags_text_chooses_the_search_that_its_number_does(published, flags, strategy):
    assert decoding_config(open_model(published).description, flags).strategy == strategy


def test_tool_calls_that_a_template_would_drop_are_refused(tmp_path):
    write_published(tmp_path, "llama", tokenizer="pieces")
    call = {"role": "assistant", "tool_calls": [{"name": "weather", "arguments": {"city": "Bonn"}}]}
    with pytest.raises(UserError, match="tool call"):
        predicted(tmp_path, [{"role": "user", "content": "one"}, call, {"role": "user", "content": "two"}])
