"""The official client against a real server."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers

import trainkit
from tests.hf_models import load_oracle
from tests.serving.support import HELLO, Server
from tests.support import sentence_pairs
from tests.tuning import QLORA
from trainkit.readers.words import NEWLINE

PROMPTS = [source for source, _ in sentence_pairs(12, seed=5)]


def predicted(model, prompts, **options):
    return [each.replace(NEWLINE, "\n") for each in trainkit.predict(model, prompts, device="cpu", **options)]


def chat(server, prompt="hello there", **options):
    options = {"model": "tiny", "max_tokens": 30, "temperature": 0} | options
    return server.client.chat.completions.create(messages=[{"role": "user", "content": prompt}], **options)


def test_greedy_text_is_predicts_whatever_else_is_in_the_batch(server, published):
    def reply(number):
        if number % 3 == 2:
            return chat(server, temperature=0.5 + number / 10, n=2, max_tokens=5 + number)
        if number % 3:
            return chat(server, PROMPTS[number // 3]).choices[0].message.content
        return "".join(
            each.choices[0].delta.content or "" for each in chat(server, PROMPTS[number // 3], stream=True)
        )

    with ThreadPoolExecutor(8) as clients:
        replies = list(clients.map(reply, range(3 * len(PROMPTS))))
    assert replies[0::3] == replies[1::3] == predicted(published, PROMPTS, max_length=30, temperature=0)


def test_a_seed_gives_predicts_samples_and_a_stream_the_same(server, published):
    options = {
        "model": "tiny",
        "prompt": ["red\ndog", "cat"],
        "max_tokens": 40,
        "n": 3,
        "seed": 4,
        "top_p": 0.9,
    }
    whole, texts = server.client.completions.create(**options), [""] * 6
    *chunks, last = server.client.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    for (choice,) in (each.choices for each in chunks):
        texts[choice.index] += choice.text
    wanted = predicted(
        published, [f"red{NEWLINE}dog", "cat"], chat=False, max_length=40, n_best=3, seed=4, top_p=0.9
    )
    assert texts == [each.text for each in whole.choices] == wanted and len(set(texts)) == 6
    assert last.usage == whole.usage and not last.choices


def test_a_stop_string_ends_the_text_before_it(server):
    options = {"temperature": 1, "seed": 1, "max_tokens": 60, "extra_body": {"min_tokens": 60}}
    whole = chat(server, **options)
    text = whole.choices[0].message.content
    assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == ("length", 60)
    for stop in (text[:1], text[9:14], text[30:33]):
        cut = chat(server, **options, stop=["never there", stop])
        chunks = [each.choices[0] for each in chat(server, **options, stop=stop, stream=True)]
        streamed = "".join(each.delta.content or "" for each in chunks)
        assert streamed == cut.choices[0].message.content == text[: text.index(stop)]
        assert chunks[-1].finish_reason == cut.choices[0].finish_reason == "stop"
        assert cut.usage.completion_tokens < 60


def test_log_probabilities_and_usage_are_transformers(server, published):
    tokenizer, oracle = transformers.AutoTokenizer.from_pretrained(published), load_oracle(published)
    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    with torch.no_grad():
        table = oracle(torch.tensor([ids])).logits[0].log_softmax(1)
    reply = chat(server, max_tokens=2, logprobs=True, top_logprobs=3)
    first = reply.choices[0].logprobs.content[0]
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(ids), len(ids) + 2)
    assert [each.logprob for each in first.top_logprobs] == pytest.approx(
        table[-1].topk(3).values.tolist(), abs=1e-4
    )
    assert (first.token, first.logprob) == (
        tokenizer.decode(table[-1].argmax()),
        first.top_logprobs[0].logprob,
    )
    (echoed,) = server.client.completions.create(
        model="tiny", prompt=ids, echo=True, logprobs=0, max_tokens=0
    ).choices
    scores, text = echoed.logprobs, tokenizer.decode(ids)
    assert scores.token_logprobs[0] is None and echoed.text == "".join(scores.tokens) == text
    assert scores.token_logprobs[1:] == pytest.approx(table[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
    assert all(
        text.startswith(token, at) for token, at in zip(scores.tokens, scores.text_offset, strict=True)
    )


def test_tools_reach_the_template_unless_the_choice_is_none(server):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    plain, offered, withheld = (
        chat(server, max_tokens=1, **each).usage.prompt_tokens
        for each in ({}, {"tools": tools}, {"tools": tools, "tool_choice": "none"})
    )
    assert plain == withheld < offered


def test_offsets_count_a_character_of_several_tokens_once(server):
    (echoed,) = server.client.completions.create(
        model="tiny", prompt="a😀 b", echo=True, logprobs=0, max_tokens=0
    ).choices
    assert echoed.logprobs.text_offset[-1] == 4 - len(echoed.logprobs.tokens[-1])


def test_a_developers_message_is_the_systems(server):
    def reply(role):
        body = {"messages": [{"role": role, "content": "Be brief."}, *HELLO], "max_tokens": 5, "top_p": 1}
        answer = server.ask("/v1/chat/completions", body)[1]
        return answer["usage"], answer["choices"]

    assert reply("developer") == reply("system")


def test_models_are_listed(server):
    assert [each.id for each in server.client.models.list()] == [server.client.models.retrieve("tiny").id]
    with pytest.raises(openai.NotFoundError, match="choose from tiny"):
        chat(server, model="gpt-4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frequency_penalty": 0.5}, "`frequency_penalty` is not supported, except as 0"),
        ({"response_format": {"type": "json_object"}}, "`response_format` is not supported"),
        ({"extra_body": {"beams": 2}}, "`beams` is not supported"),
        ({"tool_choice": "required"}, "`tool_choice`"),
        ({"tools": [{"type": "web_search"}]}, "must be a function"),
        ({"temperature": -1}, "`temperature`"),
        ({"top_logprobs": 2}, "needs `logprobs: true`"),
        ({"max_tokens": 199}, "context holds 200"),
        ({"prompt": "word " * 300}, "the model reads 256"),
        ({"prompt": [{"type": "image_url", "image_url": {"url": "x"}}]}, "not text"),
    ],
)
def test_what_is_not_supported_is_refused(server, options, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        chat(server, **options)
    assert (caught.value.code == "context_length_exceeded") == ("200" in message or "256" in message)


def test_values_that_ask_for_nothing_pass(server):
    assert chat(server, frequency_penalty=0.0, logit_bias={}, stop=None, user="me", max_tokens=1).choices


@pytest.mark.slow
def test_adapters_on_one_base_answer_as_each_does_alone(tuning):
    tuning.train("training.learning_rate=0.05", run="one")
    tuning.train("training.learning_rate=0.05", QLORA, "seed=2", run="two")
    folders = {"base": "base", "one": "one", "two": "two"}
    wanted = {
        name: predicted(each, PROMPTS[:3], max_length=8, temperature=0) for name, each in folders.items()
    }
    with (
        Server("base", "--adapter=one=one", "--adapter", "two=two") as server,
        ThreadPoolExecutor(9) as clients,
    ):
        asked = {
            name: [clients.submit(chat, server, each, model=name, max_tokens=8) for each in PROMPTS[:3]]
            for name in folders
        }
        found = {
            name: [each.result().choices[0].message.content for each in replies]
            for name, replies in asked.items()
        }
    assert found == wanted and len(set(map(tuple, wanted.values()))) == 3


def test_adapters_hold_their_base_once(tuning):
    from trainkit.adapters.packing import SharedWeights
    from trainkit.api.models import load_model
    from trainkit.formats.opening import open_model

    tuning.train("training.train_steps=1")
    shared = SharedWeights()
    base, *adapters = (load_model(open_model(each), "cpu", shared=shared) for each in ("base", "run", "run"))
    assert len({id(each.decoder.layers[0].mlp.down_proj.weight) for each in (base, *adapters)}) == 1


def test_adapters_whose_bases_are_quantized_differently_share_no_codes(tuning):
    from trainkit.adapters.packing import SharedWeights
    from trainkit.api.models import load_model
    from trainkit.formats.opening import open_model

    shared = SharedWeights()
    for size in (16, 32):
        keys = f"training={{quant_layers: all-linear, quant_type: awq_gemm, group_size: {size}}}"
        tuning.train(keys, "training.train_steps=1", run=f"run{size}")
        weight = (
            load_model(open_model(f"run{size}"), "cpu", shared=shared).decoder.layers[0].mlp.up_proj.weight
        )
        assert weight.scales.shape[1] == weight.shape[1] // size


@pytest.mark.slow
def test_an_encoder_decoder_translates(trained):
    lines = trained.lines("valid.src")[:4]
    wanted = predicted(trained.run, lines, beam_size=2)
    with Server(trained.run) as server:
        status, reply = server.ask(
            "/translate", {"text": [*lines[:2], f"{lines[2]}\n\n{lines[3]}", ""], "beam_size": 2}
        )
        assert status == 200
        assert [each["text"] for each in reply["translations"]] == [*wanted[:2], "\n\n".join(wanted[2:]), ""]
        assert server.ask("/translate", {"text": ""})[0] == 200
        assert server.ask("/translate", {"text": "dog", "tgt_lang": "fr"})[0] == 400
        assert "use /translate" in server.ask("/v1/completions", {"prompt": "dog"})[1]["error"]["message"]


@pytest.mark.slow
def test_the_harnesss_openai_back_end_scores_through_it(server, published):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    ours = LocalCompletionsAPI(
        f"{server.url}/v1/completions", model="tiny", tokenizer=str(published), batch_size=3, max_length=200
    )
    theirs = HFLM(str(published), device="cpu", dtype="float32")
    pairs = [
        Instance("loglikelihood", {}, (source, f" {target}"), 0) for source, target in sentence_pairs(7, 1)
    ]
    for found, wanted in zip(ours.loglikelihood(pairs), theirs.loglikelihood(pairs), strict=True):
        assert found[0] == pytest.approx(wanted[0], abs=1e-3) and found[1] == wanted[1]
    settings = {"until": ["e"], "max_gen_toks": 6, "do_sample": False}
    asks = [Instance("generate_until", {}, (each, settings), 0) for each in PROMPTS[:4]]
    assert ours.generate_until(asks) == theirs.generate_until(asks)
