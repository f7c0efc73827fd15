"""The `transforms` list, the `transforms_configs:` section, and transforms that plugins register."""

import sys
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, get_args

from pydantic import AfterValidator, ConfigDict, ValidationError, WithJsonSchema, model_validator
from pydantic_core import InitErrorDetails

from trainkit.config.loading.diagnostics import check_choice, option_errors, typed_options
from trainkit.config.sections import augmentations, tokenizers, transform_options
from trainkit.config.sections.transform_options import TransformOptions
from trainkit.errors import UserError
from trainkit.options import Diagnostic, Section, option, under

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_ENTRY_POINT_GROUP = "trainkit.transforms"
SUBWORD_TOKENIZERS = ("sentencepiece", "bpe", "onmt_tokenize")
TOKENIZERS = (*SUBWORD_TOKENIZERS, "characters", "huggingface_tokenize")
"""The transforms that split text into a model's tokens. A recipe uses at most one."""
FILTERS = ("filtertoolong", "filtertooshort", "clean")
NOISE = ("switchout", "tokendrop", "tokenmask", "bart")
DOCIFY = "docify"
PAIR_FILES = {"fuzzymatch": "tm_path", "terminology": "termbase_path", "inlinetags": "tags_dictionary_path"}
"""The transforms that read a list of pairs and write marker tokens, each with the key that names its file."""
PROMPT_END = "insert_mask_before_placeholder"
FILE_KEYS = {*tokenizers.MODEL_KEYS, "path"}
"""The tokenizer options that name files."""
FILE_KEYS_BY_NAME = dict.fromkeys(TOKENIZERS, FILE_KEYS) | {name: {key} for name, key in PAIR_FILES.items()}
"""Each transform's options that name files, of which a model or a fingerprint has the content instead."""

_ON_TEXT = ("normalize", "clean", "uppercase", PROMPT_END, *PAIR_FILES)
# Other parts of the fingerprint cover these, in a form that stored runs must keep matching.
_FINGERPRINTED_ELSEWHERE = ("sentencepiece", "characters", "huggingface_tokenize", "filtertoolong")


def plugin_names() -> list[str]:
    return sorted({each.name for each in _entry_points(tuple(sys.path))})


@cache
def _entry_points(_search_path: tuple[str, ...]) -> list["EntryPoint"]:
    from importlib.metadata import entry_points

    return list(entry_points(group=_ENTRY_POINT_GROUP))


def load_plugin(name: str) -> Any:
    """Import a plugin transform's class. Only plugins that a recipe names are ever imported."""
    found = {each.value: each for each in _entry_points(tuple(sys.path)) if each.name == name}
    if not found:
        raise UserError(f"the transform {name} is not installed; install the package that offers it")
    if len(found) > 1:
        raise UserError(f"the transform {name} is both {' and '.join(sorted(found))}; uninstall one")
    ((target, entry_point),) = found.items()
    try:
        plugin = entry_point.load()
    except Exception as error:
        raise UserError(f"cannot load the transform {name} from {target}: {error!r}") from error
    if not (isinstance(plugin, type) and hasattr(plugin, "takes_text")):
        raise UserError(f"{target} must subclass trainkit.TextTransform or trainkit.TokenTransform")
    options = getattr(plugin, "Options", None)
    if not (isinstance(options, type) and issubclass(options, TransformOptions)):
        raise UserError(f"{target}.Options must subclass trainkit.TransformOptions")
    return plugin


def is_plugin(name: object) -> bool:
    return name not in BUILT_IN and name in plugin_names()


def _known(name: str) -> str:
    # Listing the plugins scans every installed package, so it waits for a name that is not built in.
    return name if name in BUILT_IN else check_choice(name, [*BUILT_IN, *plugin_names()])


def takes_text(name: str) -> bool:
    """Whether the transform must come before the tokenizer."""
    return name in _ON_TEXT or (is_plugin(name) and load_plugin(name).takes_text)


def acts_outside_training(name: str) -> bool:
    return (
        load_plugin(name).acts_outside_training()
        if is_plugin(name)
        else name not in (*FILTERS, *NOISE, "uppercase", "inlinetags")
    )


def tokenizers_among(names: Sequence[str]) -> list[str]:
    return [name for name in TOKENIZERS if name in names]


def with_tokenizer(names: Sequence[str], tokenizer: str) -> list[str]:
    """`names`, with the tokenizer inserted as early as possible if it is missing."""
    if tokenizer in names:
        return list(names)
    place = max((at for at, name in enumerate(names, start=1) if takes_text(name)), default=0)
    return [*names[:place], tokenizer, *names[place:]]


def with_docify(names: Sequence[str], trained: Sequence[Sequence[str]]) -> list[str]:
    """`names`, with `docify` if one of the `trained` lists has it: after what precedes it there."""
    model = next((each for each in trained if DOCIFY in each), None)
    if model is None or DOCIFY in names:
        return list(names)
    earlier = {*model[: model.index(DOCIFY)], *TOKENIZERS}
    places = (at for at, name in enumerate(names, start=1) if name in earlier or takes_text(name))
    place = max(places, default=0)
    return [*names[:place], DOCIFY, *names[place:]]


def transform_conflicts(names: list[str]) -> Iterator[Diagnostic]:
    listed = tokenizers_among(names)
    yield from _order_conflicts(names, has_tokenizer=bool(listed))
    for name in (*listed, DOCIFY):
        if names.count(name) > 1:
            yield Diagnostic("transforms", f"lists {name} twice")
    if len(listed) > 1:
        yield Diagnostic(
            "transforms", f"lists both {' and '.join(listed)}, which each split the text; keep one"
        )
    elif listed:
        place = names.index(listed[0])
        for name in filter(takes_text, names[place:]):
            yield Diagnostic("transforms", f"{name} works on text, so list it before {listed[0]}")
        for name in {*NOISE, DOCIFY}.intersection(names[:place]):
            yield Diagnostic(
                "transforms", f"{name} works on the model's tokens, so list it after {listed[0]}"
            )


def _order_conflicts(names: list[str], *, has_tokenizer: bool) -> Iterator[Diagnostic]:
    if DOCIFY in names and PROMPT_END in names:
        yield Diagnostic(
            "transforms", f"{DOCIFY} would join lines that each have a prompt; keep it or {PROMPT_END}"
        )
    for place, name in enumerate(names):
        if name in ("terminology", "inlinetags") and "fuzzymatch" in names[place:]:
            yield Diagnostic("transforms", f"fuzzymatch looks up the plain source, so list it before {name}")
        if name in (DOCIFY, "bart") and not has_tokenizer:
            for later in filter(takes_text, names[place:]):
                yield Diagnostic("transforms", f"{later} works on text, so list it before {name}")


class TransformsConfig(Section):
    """The options of each transform. A plugin's go under its name too."""

    model_config = ConfigDict(extra="allow")

    sentencepiece: tokenizers.SentencePieceConfig = option(
        tokenizers.SentencePieceConfig.model_construct(), "SentencePiece."
    )
    # None keeps a section out of the recorded recipe of a run that does not use it.
    bpe: tokenizers.BpeConfig | None = option(None, "BPE, with subword-nmt's codes.")
    onmt_tokenize: tokenizers.OnmtTokenizeConfig | None = option(None, "OpenNMT's Tokenizer.")
    characters: tokenizers.CharactersConfig | None = option(None, "Characters. It has no options.")
    huggingface_tokenize: tokenizers.HuggingFaceTokenizeConfig | None = option(
        None, "A Hugging Face tokenizer."
    )
    filtertoolong: transform_options.FilterTooLongConfig = option(
        transform_options.FilterTooLongConfig.model_construct(), "Upper limits on length."
    )
    filtertooshort: transform_options.FilterTooShortConfig | None = option(None, "Lower limits on length.")
    prefix: transform_options.PrefixConfig | None = option(None, "What goes before each example.")
    suffix: transform_options.SuffixConfig | None = option(None, "What goes after each example.")
    normalize: transform_options.NormalizeConfig | None = option(None, "Moses punctuation normalization.")
    clean: transform_options.CleanConfig | None = option(None, "Rules that drop noise.")
    uppercase: transform_options.UppercaseConfig | None = option(None, "Random uppercasing.")
    switchout: transform_options.SwitchOutConfig | None = option(None, "Random token replacement.")
    tokendrop: transform_options.TokenDropConfig | None = option(None, "Random token removal.")
    tokenmask: transform_options.TokenMaskConfig | None = option(None, "Random token masking.")
    insert_mask_before_placeholder: transform_options.PromptEndConfig | None = option(
        None, "Where a prompt ends."
    )
    docify: augmentations.DocifyConfig | None = option(None, "Joining lines into documents.")
    terminology: augmentations.TerminologyConfig | None = option(None, "Terms with their translations.")
    inlinetags: augmentations.InlineTagsConfig | None = option(None, "Tags for the model to carry over.")
    fuzzymatch: augmentations.FuzzyMatchConfig | None = option(None, "Matches from a translation memory.")
    bart: augmentations.BartConfig | None = option(None, "BART's noise.")

    @model_validator(mode="before")
    @classmethod
    def _type_plugin_options(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = {name: given for name, given in values.items() if name in BUILT_IN or given is not None}
        if unknown := [name for name in values if name not in BUILT_IN and not is_plugin(name)]:
            errors = [
                InitErrorDetails(type="extra_forbidden", loc=(key,), input=values[key]) for key in unknown
            ]
            raise ValidationError.from_exception_data(cls.__name__, errors)
        for name in filter(is_plugin, values):
            values[name] = typed_options(load_plugin(name).Options, values[name])
        return values

    @property
    def plugins(self) -> dict[str, Any]:
        return self.model_extra or {}

    def of(self, name: str, keys: transform_options.TransformKeys | None = None) -> Any:
        """A transform's options, or its defaults, with the corpus's overrides in `keys` applied."""
        if name not in BUILT_IN:
            return load_plugin(name).Options.model_validate(self.plugins.get(name, {}))
        options = getattr(self, name) or get_args(type(self).model_fields[name].annotation)[0]()
        return keys.amended(options) if keys and name in transform_options.AMENDED else options

    def settings(self, names: Sequence[str], keys: transform_options.TransformKeys) -> list[list[Any]]:
        """A corpus's effective options, for fingerprints. Empty for the most basic transforms."""
        return [
            [name, self.of(name, keys).model_dump(mode="json", exclude=FILE_KEYS_BY_NAME.get(name))]
            for name in names
            if name not in _FINGERPRINTED_ELSEWHERE
        ]

    def markers(self, names: Collection[str]) -> dict[tokenizers.Side, list[str]]:
        """The marker tokens that those transforms write on each side."""
        written = {name: self.of(name).markers for name in PAIR_FILES if name in names}
        source = list(dict.fromkeys(token for tokens in written.values() for token in tokens))
        return {"src": source, "tgt": written.get("inlinetags", [])} if source else {}

    def plugin_conflicts(self, name: str) -> Iterator[Diagnostic]:
        return under((name,), option_errors(name, load_plugin(name).Options, self.plugins.get(name, {})))

    def conflicts(self) -> Iterator[Diagnostic]:
        for name in self.plugins:
            yield from self.plugin_conflicts(name)


BUILT_IN = tuple(TransformsConfig.model_fields)
ListedTransform = Annotated[
    str, AfterValidator(_known), WithJsonSchema({"type": "string", "examples": list(BUILT_IN)})
]
