"""Encodes the examples of post-training: preference pairs, labelled replies, and prompts to sample from."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trainkit.data.codec.base import TextCodec
from trainkit.data.corpus.corpora import Corpus
from trainkit.data.corpus.span import Conversation, Record, Span
from trainkit.data.encoding import EQUAL_REPLIES, OVERLONG, Drops, Encoder, EncodingRules, Example
from trainkit.data.rows import Row, mask_token
from trainkit.errors import UserError
from trainkit.readers.words import NEWLINE, is_blank
from trainkit.records import Answer
from trainkit.scores import final_number


def encoder_for(codec: TextCodec, corpora: Sequence[Corpus], rules: EncodingRules) -> Encoder:
    """All of a recipe's corpora have one reading."""
    if (reading := corpora[0].reading) == "supervised":
        return Encoder(codec, corpora, rules)
    for corpus in corpora:
        if corpus.is_running_text or corpus.layout == "lines":
            fault = f"{corpus.describe_files()} holds {corpus.layout}, but this objective needs prompts"
            raise UserError(f"corpus {corpus.name}: {fault}; use a table, or path_src with path_tgt")
    kind = {"prompts": _PromptEncoder, "replies": _LastReplyEncoder}.get(reading, _PreferenceEncoder)
    return kind(codec, corpora, replace(rules, masks_prompts=True))


def _json(extra: dict[str, Any] | None) -> bytes:
    return json.dumps(extra or {}, ensure_ascii=False).encode()


class _ReplyEncoder(Encoder):
    """An example is one sequence, of which only the reply carries a loss."""

    def __init__(self, codec: TextCodec, corpora: Sequence[Corpus], rules: EncodingRules) -> None:
        super().__init__(codec, corpora, rules)
        self._reading = corpora[0].reading

    def _reply(self, span: Span, record: Record, drops: Drops) -> Row | None:
        # The reader has marked the turns of a list of messages, but not those of a `history`.
        if record.conversation and ("tgt" in record.texts or self._reading == "replies"):
            *earlier, last = record.conversation.messages
            turns = [each | {"weight": 0} if each["role"] == "assistant" else each for each in earlier]
            record = replace(record, conversation=record.conversation._replace(messages=[*turns, last]))
        rows = Encoder._rows(self, span, record, drops)
        if len(rows) > 1:
            fault = "the chat template rewrites a reply's earlier turns; give each reply one turn"
            drops.add_bad(span.where(record), fault)
        return rows[0] if len(rows) == 1 else None

    def _fit_to_limit(self, example: Example, span: Span, record: Record, drops: Drops) -> Row | None:
        ids = example.ids
        if self.codec.translates:
            # Decoding is given a language token or a target's prefix, so those are not the model's choice.
            given = len(self._opening(span))
            ids = [ids[0], *map(mask_token, ids[1:given]), *ids[given:]]
        if self._reading == "rankings":
            ids = [*ids, mask_token(self.codec.end_id)]
        return super()._fit_to_limit(replace(example, ids=ids), span, record, drops)

    def _opening(self, span: Span) -> list[int]:
        forced = self.codec.forced_ids(self._pipelines[span.corpus])
        return [*self.codec.opening(self._configs[span.corpus].tgt_lang), *forced]


class _PreferenceEncoder(_ReplyEncoder):
    """A pair is one row, but as `labels` it is two."""

    def _rows(self, span: Span, record: Record, drops: Drops) -> list[Row | None]:
        chosen = self._reply(span, record, drops)
        if chosen is None or record.rejected is None:
            return [chosen and chosen._replace(extra=_json(record.extra))]
        if (rejected := self._reply(span, record.rejected, drops)) is None:
            return []
        if chosen.labels == rejected.labels:
            drops.add(EQUAL_REPLIES, span.where(record))
            return []
        if self._reading == "labels":
            pairs = (chosen, True), (rejected, False)
            return [row._replace(extra=_json({"label": label})) for row, label in pairs]
        return [chosen._replace(rejected=rejected, extra=_json(record.extra))]


class _LastReplyEncoder(_ReplyEncoder):
    def _rows(self, span: Span, record: Record, drops: Drops) -> list[Row | None]:
        row = self._reply(span, record, drops)
        return [row and row._replace(extra=_json({}))]


class _PromptEncoder(_ReplyEncoder):
    """A row reads its prompt, as prediction would. Its one label stands for the reply that is to be sampled.

    Its `extra` also has the `prompt` as it was written, the `conversation` and the languages that the model
    reads, `where` it was, and whether it `is_chat`.
    """

    def __init__(self, codec: TextCodec, corpora: Sequence[Corpus], rules: EncodingRules) -> None:
        super().__init__(codec, corpora, rules)
        self._prompting = corpora[0].prompting

    def _rows(self, span: Span, record: Record, drops: Drops) -> list[Row | None]:
        if record.extra and record.extra.get("label") is False:  # A bad reply is no reference.
            return []
        codec, where = self.codec, span.where(record)
        texts = {side: text.replace(NEWLINE, "\n") for side, text in record.texts.items()}
        is_listed = self._layouts[span.corpus] == "conversations"
        if is_blank(texts["src"]) and not is_listed:
            self._drop_empty(span, record, "src", drops)
            return []
        is_chat = codec.chat is not None and self._layouts[span.corpus] != "pairs"
        written = record.conversation or Conversation([{"role": "user", "content": texts["src"]}])
        turns = written.unanswered(self._prompting.system if is_chat else None)
        extra = record.extra or {}
        if "columns" not in extra:  # Files of lines, or a table of preferences whose prompts a metric reads.
            reference = written.messages[-1]["content"] if is_listed else texts.get("tgt")
            extra = {"columns": {} if is_listed else texts, "reference": reference}
        try:
            _check_answer(extra["reference"], self._prompting.answer)
            source, ids, rejection = self._chat(span, turns) if is_chat else self._plain_prompt(span, record)
        except UserError as error:
            drops.add_bad(where, str(error))
            return []
        # A prompt that is cut short asks for something else.
        if max(len(source), len(ids) + 1) > self.rules.length_limit:
            rejection = OVERLONG
            drops.lengths.append(max(len(source), len(ids) + 1))
        if rejection and (self.rules.seed is not None or rejection == OVERLONG):
            drops.add(rejection, where)
            return []
        extra = extra | self._configs[span.corpus].model_dump(include={"src_lang", "tgt_lang"})
        extra["prompt"] = _unweighted(written.unanswered(None)) if is_listed else texts["src"]
        extra |= {"conversation": turns, "where": where, "is_chat": is_chat}
        return [Row(source, ids[0], [*map(mask_token, ids[1:]), codec.end_id], extra=_json(extra))]

    def _chat(self, span: Span, turns: Conversation) -> tuple[list[int], list[int], str | None]:
        chat, codec = self.codec.chat, self.codec
        assert chat
        chat.check_not_rendered(turns.messages)
        ids = chat.tokenizer.within(chat.prompt(*turns), codec.sizes[0])
        return (
            [],
            ids,
            self._pipelines[span.corpus].rejection({"src": codec.output_vocabulary.tokens_of(ids)}),
        )

    def _plain_prompt(self, span: Span, record: Record) -> tuple[list[int], list[int], str | None]:
        codec = self.codec
        if part := record.conversation and record.conversation.beyond_plain_text:
            raise UserError(f"this row has {part}, but the model has no chat template")
        tokens, rejection, _ = self._pipelines[span.corpus].apply(record.texts, self._random(span, record))
        ids = codec.vocabularies["src"].ids_of(tokens["src"])
        if codec.translates:
            source = codec.framed_source(ids, self._configs[span.corpus].src_lang, 2**31)
            return source, self._opening(span), rejection
        return [], [*codec.opening(), *ids, *codec.forced_ids(self._pipelines[span.corpus])], rejection


def _check_answer(reference: str | None, needed: Answer | None) -> None:
    if needed and reference is None:
        hint = "give it one text or number, in a column such as `answer`, or in path_tgt"
        raise UserError(f"the reward needs an answer to compare with; {hint}")
    if needed == "number" and final_number(reference or "") is None:
        fault = f"its answer, {(reference or '')[-60:]!r}, ends in no plain number or fraction"
        raise UserError(f"{fault}, which the reward final_number needs")


def _unweighted(turns: Conversation) -> list[dict[str, Any]]:
    return [{key: value for key, value in each.items() if key != "weight"} for each in turns.messages]
