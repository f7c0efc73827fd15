"""The part of the model card that shows how to translate."""

import json
from collections.abc import Iterator

from trainkit.data.codec.base import NativeCodec
from trainkit.exporting.translation.plan import Plan
from trainkit.exporting.translation.shape import MBART


def usage(plan: Plan, name: str) -> str:
    """`name` is what `from_pretrained` takes: a repository or a folder."""
    return "\n\n".join(["\n".join(["```python", *_code(plan, name), "```"]), *_notes(plan)])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _code(plan: Plan, name: str) -> list[str]:
    codec, inference = plan.description.codec, plan.description.inference
    prefix, suffix = (plan.affixes[key] for key in ("src_prefix", "src_suffix"))
    before, after = (
        each.known[:1] * (len(each.known) > 1 or each.default is None) for each in (prefix, suffix)
    )
    text, language, options = " ".join([*before, "A dog runs.", *after]), "", ""
    if codec.languages:
        language = f", src_lang={_quoted(inference.src_lang or next(iter(codec.languages)))}"
    if plan.first_ids:
        first = plan.first_ids[plan.first or next(iter(plan.first_ids))]
        token = plan.tokenizer.spelling(plan.tokenizer.table.tokens[first])
        options = f", forced_bos_token_id=tokenizer.convert_tokens_to_ids({_quoted(token)})"
    options += ", tokenizer=tokenizer" * bool(inference.stop_strings)
    return [
        "from transformers import AutoModelForSeq2SeqLM, AutoTokenizer",
        "",
        f"tokenizer = AutoTokenizer.from_pretrained({_quoted(name)}{language})",
        f"model = AutoModelForSeq2SeqLM.from_pretrained({_quoted(name)})",
        f'inputs = tokenizer([{_quoted(text)}], return_tensors="pt", padding=True)',
        f"outputs = model.generate(**inputs{options})",
        "print(tokenizer.batch_decode(outputs, skip_special_tokens=True))",
    ]


def _notes(plan: Plan) -> Iterator[str]:
    for key, place in (("src_prefix", "Start"), ("src_suffix", "End")):
        affix = plan.affixes[key]
        if len(affix.known) > 1 or (affix.known and not affix.default):
            listed = " or ".join(f"`{each}`" for each in affix.known)
            default = f" Otherwise the tokenizer adds `{affix.default}`." if affix.default else ""
            yield f"{place} a text with {listed}, set off by a space.{default}"
    if len(known := plan.affixes["tgt_prefix"].known) > 1:
        listed = " or ".join(f"{plan.first_ids[each]} for `{each}`" for each in known)
        yield f"`forced_bos_token_id` chooses the output's tag: {listed}."
    if not isinstance(codec := plan.description.codec, NativeCodec):
        return
    sides = [(codec.vocabularies[each].tokens, codec.subwords.get(each)) for each in codec.vocabularies]
    splits_alike = len({model and model.serialized for _, model in sides}) == 1 and sides[0][0] == sides[1][0]
    if not splits_alike or any(each.known for each in plan.affixes.values()):
        yield "The tokenizer encodes sources only: `text_target` does not give the labels of training."
    else:
        yield "The tokenizer adds no end token. To train or score, append `eos_token_id` to the labels."
    if plan.target == MBART and codec.start_id != codec.end_id:
        yield "With labels, also pass `decoder_input_ids`, or mBART starts them from the wrong token."
