"""Tiny tokenizers in the files of the published families."""

import io
import json
from collections import Counter
from functools import cache, partial
from itertools import pairwise

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

CHATML = (
    "{% if tools %}{{ '<|im_start|>system\\nTools: ' + tools | tojson + '<|im_end|>\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + (message.content or '') }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ '<call>' + call.function | tojson + '</call>' }}{% endfor %}"
    "{{ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
INST = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'system' %}{{ '<<SYS>> ' + message.content | trim + ' <</SYS>> ' }}"
    "{% elif message.role == 'user' %}{{ '[INST] ' + message.content | trim + ' [/INST]' }}"
    "{% elif message.role == 'assistant' %}{{ ' ' + message.content | trim + eos_token }}"
    "{% else %}{{ raise_exception('there is no role ' + message.role) }}{% endif %}"
    "{% endfor %}"
)
NLLB_LANGUAGES = ["deu_Latn", "eng_Latn", "fra_Latn", "spa_Latn"]
SENTENCES = [
    "the quick brown fox jumps over the lazy dog",
    "the user asks a question and the assistant gives an answer",
    "hello there, what is the weather in the north today?",
    "one two three four five six seven eight nine ten",
    "der schnelle braune Fuchs springt über den faulen Hund",
    "le renard brun saute par-dessus le chien très paresseux",
    "a system of small models learns to read, to write and to count",
    "every morning she walks along the river bank",
    "yes, thank you; no, that is not what I said!",
]
_LETTERS = sorted({*"".join(SENTENCES), *"äß", *map(chr, range(33, 127)), "▁"} - {" "})
_OWN = object()


def write_tokenizer(folder, kind, template=_OWN):
    """Writes a tokenizer of `kind`: a key of `_KINDS`. Returns the number of its tokens.

    `template` replaces the kind's own chat template; None leaves it out.
    """
    folder.mkdir(parents=True, exist_ok=True)
    write, own_template = _KINDS[kind]
    count, config = write(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if (text := own_template if template is _OWN else template) is not None:
        (folder / "chat_template.jinja").write_text(text, encoding="utf-8")
    return count


def _write_bytes(folder):
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = [word for line in SENTENCES for word, _ in splitter.pre_tokenize_str(line)]
    tokenizer = Tokenizer(models.BPE(*_learn(sorted(splitter.alphabet()), words, 61)))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    config = {"tokenizer_class": "GPT2Tokenizer", "bos_token": None, "unk_token": None}
    return _save(folder, tokenizer), config | {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}


def _write_pieces(folder):
    specials = ["<unk>", "<s>", "</s>"]
    alphabet = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *sorted({*"".join(_words())})]
    model = models.BPE(*_learn(alphabet, _words(), 60), unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(specials)
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
    return _save(folder, tokenizer), config | {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}


def _write_nllb(folder):
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    tables = _learn([*specials, *_LETTERS], _words(), 200)
    tokenizer = Tokenizer(models.BPE(*tables, unk_token="<unk>", fuse_unk=True))
    tokenizer.normalizer = normalizers.Precompiled(_character_map())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens([*specials, *NLLB_LANGUAGES, "<mask>"])
    config = {"tokenizer_class": "NllbTokenizer", "additional_special_tokens": NLLB_LANGUAGES}
    return _save(folder, tokenizer), config


def _write_m2m100(folder):
    import sentencepiece  # Here, since `check-gpu` runs some tests where it is not installed.
    from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES

    (folder / "sentencepiece.bpe.model").write_bytes(_sentencepiece_model())
    processor = sentencepiece.SentencePieceProcessor(model_proto=_sentencepiece_model())
    # Sorted, so that the ids differ from SentencePiece's own, as in the published model.
    pieces = sorted(processor.id_to_piece(list(range(3, len(processor)))))
    table = {token: i for i, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", *pieces])}
    (folder / "vocab.json").write_text(json.dumps(table))
    languages = [f"__{code}__" for code in FAIRSEQ_LANGUAGE_CODES["m2m100"]]
    config = {"tokenizer_class": "M2M100Tokenizer", "additional_special_tokens": languages}
    return len(table) + len(languages), config


def _write_bart(folder):
    splitter, specials = pre_tokenizers.ByteLevel(add_prefix_space=False), ["<s>", "<pad>", "</s>", "<unk>"]
    words = [word for line in SENTENCES for word, _ in splitter.pre_tokenize_str(line)]
    tokenizer = Tokenizer(models.BPE(*_learn([*specials, *sorted(splitter.alphabet())], words, 59)))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    tokenizer.add_special_tokens([*specials, "<mask>"])
    return _save(folder, tokenizer), {"tokenizer_class": "RobertaTokenizer"}


def _write_marian(folder):
    """As in OPUS-MT, `</s>` comes first and `<pad>` last. The two sides split a text differently."""
    import sentencepiece

    pieces = set()
    for name, model in (("source", _sentencepiece_model()), ("target", _sentencepiece_model("unigram", 125))):
        (folder / f"{name}.spm").write_bytes(model)
        processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        pieces.update(processor.id_to_piece(list(range(3, len(processor)))))
    tokens = ["</s>", "<unk>", ">>deu<<", *sorted(pieces), "<pad>"]
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    return len(tokens), {"tokenizer_class": "MarianTokenizer", "source_lang": "en", "target_lang": "de"}


def _write_pieces_alone(name, file, added, folder):
    """Many folders have only a SentencePiece model, to whose pieces the class adds some tokens."""
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1} if file == "spiece.model" else {}
    (folder / file).write_bytes(_sentencepiece_model("unigram", 125, **ids))
    return 125 + added, {"tokenizer_class": name}


def _write_mbart(folder):
    from sentencepiece import sentencepiece_model_pb2
    from transformers.models.mbart.tokenization_mbart import FAIRSEQ_LANGUAGE_CODES

    proto = sentencepiece_model_pb2.ModelProto.FromString(_sentencepiece_model("unigram", 125))
    first, last = ["<s>", "<pad>", "</s>", "<unk>"], [*FAIRSEQ_LANGUAGE_CODES, "<mask>"]
    pieces = [(each.piece, each.score) for each in proto.pieces[3:]]
    scores = [*((each, 0.0) for each in first), *pieces, *((each, 0.0) for each in last)]
    tokenizer = Tokenizer(models.Unigram(scores, unk_id=3))
    tokenizer.normalizer = normalizers.Precompiled(_character_map())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens([*first, *last])
    return _save(folder, tokenizer), {"tokenizer_class": "MBartTokenizer"}


def _words():
    return [f"▁{word}" for line in SENTENCES for word in line.split()]


def _learn(alphabet, words, merge_count):
    """A vocabulary and its merges. The library's trainer breaks ties differently from run to run."""
    spelt, merges = [f" {'  '.join(word)} " for word in words], []
    while len(merges) < merge_count:
        pairs = Counter(pair for word in spelt for pair in pairwise(word.split()))
        if not pairs:
            break
        left, right = max(pairs, key=pairs.get)
        merges.append((left, right))
        spelt = [word.replace(f" {left}  {right} ", f" {left}{right} ") for word in spelt]
    tokens = dict.fromkeys([*alphabet, *(left + right for left, right in merges)])
    return {token: i for i, token in enumerate(tokens)}, merges


@cache
def _sentencepiece_model(kind="bpe", size=219, **ids):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*SENTENCES, " ".join(_LETTERS)]),
        model_writer=model,
        model_type=kind,
        vocab_size=size,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
        **ids,
    )
    return model.getvalue()


def _character_map():
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(_sentencepiece_model())
    return proto.normalizer_spec.precompiled_charsmap


def _save(folder, tokenizer):
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer.get_vocab_size()


_KINDS = {
    "bytes": (_write_bytes, CHATML),
    "pieces": (_write_pieces, INST),
    "m2m100": (_write_m2m100, None),
    "nllb": (_write_nllb, None),
    "bart": (_write_bart, None),
    "marian": (_write_marian, None),
    "mbart": (_write_mbart, None),
    "mbart50": (partial(_write_pieces_alone, "MBart50Tokenizer", "sentencepiece.bpe.model", 54), None),
    "t5": (partial(_write_pieces_alone, "T5Tokenizer", "spiece.model", 100), None),
    "pegasus": (partial(_write_pieces_alone, "PegasusTokenizer", "spiece.model", 103), None),
    "byt5": (lambda _: (384, {"tokenizer_class": "ByT5Tokenizer"}), None),
}
