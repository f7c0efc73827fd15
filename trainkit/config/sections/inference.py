"""The `inference:` section: how a model decodes."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from trainkit.config.sections.distributed import DeviceName
from trainkit.config.sections.runtime import DtypeName
from trainkit.options import Count, Diagnostic, Integer, OneOrMore, Positive, Section, Text, option
from trainkit.specs.backend import Backend

_SAMPLING_KEYS = ("top_k", "top_p", "min_p", "temperature")
CHAT_KEYS = (
    *(*_SAMPLING_KEYS, "seed", "repetition_penalty", "block_ngram_repeat", "ban_unk_token"),
    *("min_length", "max_length", "stop_strings", "system_prompt"),
)
"""The others are for many lines at once, for a translation, or for a search that cannot be streamed."""

MBR_MIN_P = 0.1
"""Label smoothing gives every token some probability, so most unfiltered samples have a random one."""


def _as_number(value: Any) -> Any:
    """A flag comes as text. What is no number is left for the schema to refuse."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return value


class InferenceConfig(Section):
    """Decoding. A recipe's values are saved with the model, as the defaults of `predict`."""

    beam_size: Positive = option(5, "The beam size. 1 is greedy decoding.")
    n_best: Positive = option(1, "Outputs for each line: the best of the beam, or that many samples.")
    length_penalty: Literal["avg", "wu", "none"] = option(
        "avg", "Divide a score by length^alpha (`avg`), by ((5 + length) / 6)^alpha (`wu`), or by 1."
    )
    alpha: float = option(1.0, "The exponent of the length penalty.", ge=0, le=10)
    coverage_penalty: Literal["none", "wu", "summary"] = option(
        "none",
        "Penalize a beam's results for source tokens that got too little (`wu`) or too much attention.",
    )
    beta: float = option(0.0, "The weight of the coverage penalty.", ge=0)
    mbr: Count = option(
        0, "Minimum Bayes risk: of this many samples, output the one nearest to the rest by chrF. 0 is off."
    )
    split_sentences: bool | None = option(
        None, "Translate each sentence of a line alone. Unset: unless the model was trained on longer texts."
    )
    min_length: Count = option(0, "The minimum output length, in tokens.")
    max_length: Positive | None = option(
        None, "The maximum output length, in tokens. Unset: only a runaway output is cut."
    )
    max_length_ratio: float | None = option(
        None, "A translation holds at most this many tokens for each source token, plus 5. 0 is off.", ge=0
    )
    top_k: Count = option(0, "Top-k sampling: keep this many of the likeliest tokens. 0 is off.")
    top_p: float = option(0.0, "Nucleus sampling: the probability to keep. 0 is off.", ge=0, le=1)
    min_p: float = option(
        0.0, "Min-p sampling: keep tokens at least this fraction as likely as the top one.", ge=0, le=1
    )
    temperature: float = option(1.0, "Divides the logits. Any value but 1 samples. 0 is greedy.", ge=0)
    repetition_penalty: float = option(1.0, "Above 1, tokens that have appeared get less likely.", gt=0)
    stop_strings: OneOrMore[Text] = option([], "An output ends with the token that completes one of these.")
    block_ngram_repeat: Count = option(0, "Block repeated n-grams of this many tokens. 0 is off.")
    ban_unk_token: bool = option(False, "Never generate the unknown token.")
    replace_unk: bool = option(False, "Replace an unknown token with the source word that it translates.")
    with_score: bool = option(False, "Follow each output with a tab and its score.")
    chat: bool | None = option(
        None, "Apply the chat template, with each line as a user turn. Unset: as the model was trained."
    )
    system_prompt: Text | None = option(None, "The system turn of each conversation that has none.")
    src_lang: Text | None = option(None, "The input's language, for a multilingual model.")
    tgt_lang: Text | None = option(None, "The output's language, for a multilingual model.")
    src_prefix: str | None = option(None, "Replaces what the `prefix` transform puts before each input.")
    tgt_prefix: str | None = option(None, "Replaces the prefix that each output is made to start with.")
    src_suffix: str | None = option(None, "Replaces what the `suffix` transform puts after each input.")
    tgt_suffix: str | None = option(None, "Replaces the suffix that is taken off each output.")
    seed: Integer = option(-1, "The sampling seed. Negative: draw one.")
    batch_size: Positive = option(2048, "Lines decoded together, in the unit of `batch_type`.")
    batch_type: Literal["sents", "tokens"] | None = option(
        None, "Unset: `sents` if `batch_size` is given, else `tokens`."
    )

    @property
    def strategy(self) -> Literal["greedy", "sample", "beam"]:
        if self.top_k == 1 or self.temperature == 0:
            return "greedy"
        if self.filters_samples or self.mbr:
            return "sample"
        return "beam" if self.beam_size > 1 else "greedy"

    @property
    def filters_samples(self) -> bool:
        return bool(self.top_k or self.top_p or self.min_p or self.temperature != 1)

    @property
    def batch_unit(self) -> Literal["sents", "tokens"]:
        return self.batch_type or ("sents" if self.given("batch_size") else "tokens")

    def defaults_under(self, choices: dict[str, Any], *, are_flags: bool = False) -> dict[str, Any]:
        """The saved keys that still apply once a caller has passed `choices`."""
        kept = self.model_dump(exclude_unset=True)
        fields = type(self).model_fields
        numbers = {key: _as_number(choices[key]) for key in _SAMPLING_KEYS if key in choices}
        samples = any(value != fields[key].default for key, value in numbers.items())
        if are_flags and numbers.get("temperature") == 1 and "beam_size" not in choices and not samples:
            # It changes no logit, so a filter that keeps every token stands for the wish to sample.
            samples, kept["top_p"] = True, self.top_p or 1.0
        samples = samples or bool(_as_number(choices.get("mbr", 0)))
        is_greedy = numbers.get("temperature") == 0 or numbers.get("top_k") == 1
        outdated = [
            # Choosing one decoding strategy must clear the saved one.
            *(("beam_size",) if samples else (*_SAMPLING_KEYS, "mbr") if "beam_size" in choices else ()),
            *(("mbr",) if is_greedy else ()),
            *(
                ("coverage_penalty", "beta")
                if samples or _as_number(choices.get("beam_size", 0)) == 1
                else ()
            ),
            *(("batch_type",) if "batch_size" in choices else ()),
        ]
        return {key: value for key, value in kept.items() if key not in outdated}

    def with_first_limits(self) -> Self:
        """A copy whose unset length limits have the values of the first edition of the defaults."""
        ratio = 2.0 if self.max_length_ratio is None else self.max_length_ratio
        return self.model_copy(update={"max_length": self.max_length or 250, "max_length_ratio": ratio})

    def conflicts(self) -> Iterator[Diagnostic]:
        width = {"greedy": 1, "beam": self.beam_size, "sample": self.mbr or self.n_best}[self.strategy]
        if self.n_best > width:
            is_forced = self.top_k == 1 or self.temperature == 0
            key = "mbr" if self.mbr else "beam_size"
            hint = "top_k: 1 and temperature: 0 are greedy" if is_forced else f"raise {key}"
            message = f"is more than the {width} hypothesis(es) that the search keeps; {hint}"
            yield Diagnostic("n_best", message, ("beam_size", *_SAMPLING_KEYS))
        if self.mbr and self.strategy == "greedy":
            yield Diagnostic(
                "mbr", "needs samples, and top_k: 1 and temperature: 0 are greedy", _SAMPLING_KEYS
            )
        if self.coverage_penalty != "none" and self.strategy != "beam":
            yield Diagnostic("coverage_penalty", "needs beam search", ("beam_size", "mbr", *_SAMPLING_KEYS))
        if self.coverage_penalty != "none" and not self.beta:
            yield Diagnostic("coverage_penalty", "needs a weight; set beta, to 0.2 for example", ("beta",))
        if self.max_length and self.min_length > self.max_length:
            yield Diagnostic("min_length", f"is more than max_length ({self.max_length})", ("max_length",))
        if self.batch_type == "sents" and not self.given("batch_size"):
            yield Diagnostic("batch_type", "`sents` needs a batch_size", ("batch_size",))

    def warnings(self) -> Iterator[Diagnostic]:
        if self.strategy != "beam" and self.beam_size > 1 and self.given("beam_size"):
            yield Diagnostic("beam_size", "has no effect beside top_k, top_p, min_p, temperature or mbr")
        if self.strategy == "beam" and self.given("temperature") and not self.given("beam_size"):
            yield Diagnostic("temperature", "has no effect at 1; to sample from all tokens, set top_p: 1")
        if self.length_penalty == "none":
            yield from self.unused("with length_penalty: none", "alpha")
        if self.coverage_penalty == "none" and self.beta:
            yield Diagnostic("beta", "has no effect without a coverage_penalty")


class PredictConfig(InferenceConfig):
    """A file for `trainkit predict -c`."""

    model_path: Text | None = option(None, "The model: a folder or a hub name.")
    ensemble: OneOrMore[Text] = option([], "Other models, of the same vocabulary, to decode together with.")
    avg_raw_probs: bool = option(False, "An ensemble averages probabilities, in place of their logarithms.")
    document: bool = option(False, "Translate the input as a document, and keep its layout and markup.")
    glossary: Text | None = option(None, "A file of terms, each with the translation that it must get.")
    report_align: bool = option(False, "Follow each translation with ` ||| ` and its word alignment.")
    base: Text | None = option(None, "An adapter's base model, if it is not where the adapter says.")
    src: Text | None = option(None, "The input file. Unset: standard input.")
    tgt: Text | None = option(None, "A translation for each input, to score in place of writing one.")
    fields: dict[Text, Text] | None = option(None, "The column of a tabular input for each role.")
    output: Text | None = option(None, "The output file. Unset: standard output.")
    backend: Backend = option("auto", "What runs the model: `native` where that can, else `transformers`.")
    device: DeviceName = option("auto", "The kind of device.")
    compute_dtype: DtypeName = option(
        "auto",
        "The compute dtype. `auto` is fp32 on the CPU, else the model's. `int8` quantizes weights.",
    )
