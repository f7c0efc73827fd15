"""The codec of an eole language model that splits text with `huggingface_tokenize`."""

import tempfile
from pathlib import Path
from typing import Any

from trainkit.data.published_codec import Framing, HFCodec
from trainkit.errors import UserError
from trainkit.formats.eole.vocabulary import EoleVocabulary
from trainkit.storage import write_json
from trainkit.text.pipeline import PIPELINE_FILE
from trainkit.text.published import HFTokenizer
from trainkit.text.tokenizer_settings import GENERIC, TOKENIZER_CONFIG_FILE


def eole_hf_codec(source: Path, vocabulary: EoleVocabulary, inference: dict[str, Any]) -> HFCodec:
    """eole takes the tokenizer.json at `source` as it stands, and the special tokens from its vocab.json."""
    if "tgt" in vocabulary.tokens:
        fault = "trainkit does not implement eole's translation models with huggingface_tokenize"
        raise UserError(f"{vocabulary.path.parent}: {fault}; name the model that it was converted from")
    tokens = vocabulary.tokens["src"]
    named = {role: token for role, token in vocabulary.specials.items() if token in tokens}
    tokenizer = _load(source, named | {"chat_template": inference.get("chat_template")}, vocabulary.start)
    stops = [named.get("eos_token"), *(inference.get("optional_eos") or ())]
    for token in filter(None, (*stops, vocabulary.start)):
        if token not in tokens or tokenizer.tokens[tokens.index(token) :][:1] != [token]:
            raise UserError(
                f"{vocabulary.path} and {source} do not give {token} the same id, so they do not fit"
            )
    framing = Framing(tuple(tokens.index(token) for token in stops if token))
    return HFCodec.of(tokenizer, len(tokens), framing, translates=False)


def _load(source: Path, settings: dict[str, Any], start: str) -> HFTokenizer:
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(source))
    except Exception as error:  # The library raises nothing more specific.
        raise UserError(f"{source}: is not a tokenizer ({error}); copy the file again") from error
    added = tokenizer.encode("").tokens
    if added and added != [start or added[0]]:
        fault = f"puts {' '.join(added)} around each text, besides eole's start token"
        raise UserError(f"{source}: {fault}, which trainkit does not implement")
    known = {
        role: each
        for role, each in settings.items()
        if each and (role == "chat_template" or tokenizer.token_to_id(each) is not None)
    }
    with tempfile.TemporaryDirectory(prefix="trainkit-tokenizer-") as name:
        folder = Path(name)
        if start and not added and (start_id := tokenizer.token_to_id(start)) is not None:
            tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
                single=["start", "$A"], special_tokens=[{"id": "start", "ids": [start_id], "tokens": [start]}]
            )
        tokenizer.save(str(folder / PIPELINE_FILE))
        write_json(folder / TOKENIZER_CONFIG_FILE, {"tokenizer_class": GENERIC, **known})
        return HFTokenizer.load(folder)
