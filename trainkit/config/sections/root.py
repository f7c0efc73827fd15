"""The top-level keys of a recipe, and the properties derived from them."""

from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator
from pydantic_core import PydanticCustomError

from trainkit.config.checks.parallelism import ParallelismCheck
from trainkit.config.sections.data import CorpusConfig, is_validation
from trainkit.config.sections.inference import InferenceConfig
from trainkit.config.sections.metrics import Metric, criterion_key, validation_metrics, with_comet
from trainkit.config.sections.model import ModelConfig
from trainkit.config.sections.objective import ObjectiveConfig
from trainkit.config.sections.tokenizers import Side, SpecialTokens, SubwordConfig
from trainkit.config.sections.training import TrainingConfig
from trainkit.config.sections.transforms import (
    PROMPT_END,
    SUBWORD_TOKENIZERS,
    TOKENIZERS,
    ListedTransform,
    TransformsConfig,
)
from trainkit.options import Count, Integer, OneOrMore, Positive, Text, option

DEFAULT_CONTEXT_LENGTH = 512
COMET_KEYS = ("comet_model", "comet_program", "comet_batch_size", "comet_device")


def _iso_date(value: Any) -> str:
    try:
        return date.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise PydanticCustomError("date", "must be a date, such as 2025-01-31") from None


class RecipeKeys(SpecialTokens):
    """A complete run: the data, the model, and how it is trained."""

    seed: Integer = option(-1, "The random seed. Negative: draw one, and record it in the run.")
    report_every: Positive = option(50, "Updates between two rows of training metrics.")
    log_file: str | None = option(None, "A file that the training log is also appended to.")
    tensorboard: bool = option(False, "Write TensorBoard logs.")
    tensorboard_log_dir: str | None = option(None, "The logs' folder. Unset: `tensorboard` in the run's.")
    report_to: OneOrMore[Literal["wandb", "mlflow", "trackio"]] = option(
        [], "Trackers that are sent the recipe and the metrics."
    )
    valid_metrics: OneOrMore[Metric] = option(
        [],
        "Metrics of the validation set's translations or replies. `FILE.py:NAME` is one of your own.",
    )
    comet_model: Text | None = option(
        None, "COMET's model: a name on the hub, a folder or a `.ckpt` file. Unset: the metric's usual one."
    )
    comet_program: Text | None = option(None, "COMET's `comet-score`. Unset: the one on PATH.")
    comet_batch_size: Positive | None = option(None, "Lines that COMET scores together. Unset: 16.")
    comet_device: Literal["cpu", "cuda"] | None = option(
        None, "Where COMET runs. Unset: `cpu`, as the memory plan leaves it no room on a GPU."
    )
    scoring_debug: bool = option(False, "Save each validation's sources, references and predictions.")
    src_vocab: Text | None = option(
        None, "The source's or language model's vocabulary; built if missing. Unset: the tokenizer's."
    )
    tgt_vocab: Text | None = option(None, "The target's vocabulary, unless `share_vocab` is set.")
    share_vocab: bool = option(False, "Use the source's vocabulary on both sides.")
    src_vocab_size: Positive = option(32768, "Maximum source vocabulary size, special tokens included.")
    tgt_vocab_size: Positive = option(32768, "Maximum target vocabulary size, special tokens included.")
    src_words_min_frequency: Count = option(0, "Minimum count of a token in the source vocabulary.")
    tgt_words_min_frequency: Count = option(0, "Minimum count of a token in the target vocabulary.")
    added_tokens: OneOrMore[Text] = option(
        [], "Tokens to add to a Hugging Face tokenizer. Their embeddings are trained, also with LoRA."
    )
    chat_template: Text | None = option(
        None,
        "A name such as `chatml`, a Jinja template, a file with one, or `none`. Unset: the tokenizer's.",
    )
    chat_template_kwargs: dict[Text, Any] = option(
        {}, "Template variables, as in `{enable_thinking: false}`."
    )
    chat_date: Annotated[str, BeforeValidator(_iso_date)] | None = option(
        None, "The date that a chat template uses as today's. Unset: the day of the run's first start."
    )
    vocab_size_multiple: Positive = option(8, "Pads each vocabulary's size up to a multiple of this.")
    save_data: Text | None = option(None, "The folder in which `train` writes the sample of `n_sample`.")
    overwrite: bool = option(False, "Replace vocabulary and sample files. Checkpoints are never replaced.")
    n_sample: Integer = option(
        0, "Lines of each corpus that `build-vocab` reads, or `train` writes as a sample. -1 is all.", ge=-1
    )
    skip_empty_level: Literal["silent", "warning", "error"] = option(
        "warning", "How a training example with an empty side is reported. It is never trained on."
    )
    cache_dir: Text | None = option(None, "Where corpus indexes are cached. Unset: the user's cache.")
    transforms: OneOrMore[ListedTransform] = option([], "Applied in order to each example.")
    transforms_configs: TransformsConfig = option(TransformsConfig.model_construct(), "Transform options.")
    data: dict[str, CorpusConfig] = option({}, "Corpora by name. `valid` and `valid_*` are validation sets.")
    model: ModelConfig = option(ModelConfig.model_construct(), "The transformer.")
    objective: ObjectiveConfig = option(ObjectiveConfig.model_construct(), "What training minimises.")
    training: TrainingConfig = option(TrainingConfig.model_construct(), "How it is trained.")
    inference: InferenceConfig = option(InferenceConfig.model_construct(), "How it decodes.")

    @property
    def sides(self) -> tuple[Side, ...]:
        """The sides that have text. A language model uses the `src` keys."""
        return ("src", "tgt") if self.model.has_encoder else ("src",)

    @property
    def training_corpora(self) -> dict[str, CorpusConfig]:
        return {name: corpus for name, corpus in self.data.items() if not is_validation(name)}

    @property
    def packs_text(self) -> bool:
        return any(corpus.path_txt for corpus in self.training_corpora.values())

    @property
    def validates(self) -> bool:
        return any(is_validation(name) or corpus.valid_fraction for name, corpus in self.data.items())

    @property
    def context_length(self) -> int:
        return self.training.context_length or self.model.resolved().n_positions or DEFAULT_CONTEXT_LENGTH

    @property
    def fit(self) -> ParallelismCheck:
        training = self.training
        if training.batch_type == "tokens":
            return ParallelismCheck(training, self.model.resolved(), training.batch_size)
        tokens = training.batch_size * self.context_length if self.packs_text else 0
        return ParallelismCheck(training, self.model.resolved(), tokens)

    @property
    def criterion(self) -> str:
        """The key in a validation row of the score that picks the best step."""
        chosen = self.training.early_stopping_criteria or self.objective.needs.criterion
        return criterion_key(chosen, self.written_metrics)

    @property
    def criterion_name(self) -> str:
        """The criterion as messages name it. A reward model's accuracy counts pairs."""
        counts_tokens = self.criterion == "accuracy" and not self.objective.needs.has_score
        return "token accuracy" if counts_tokens else self.criterion

    @property
    def written_metrics(self) -> dict[str, Any]:
        return validation_metrics(self.valid_metrics, self.training.early_stopping_criteria or "")

    @property
    def metrics(self) -> dict[str, Any]:
        """The scores of decoded text to compute, by their keys in a validation row."""
        settings = {key.removeprefix("comet_"): getattr(self, key) for key in COMET_KEYS}
        return with_comet(self.written_metrics, settings)

    def transforms_of(self, corpus: CorpusConfig) -> list[str]:
        return self.transforms if corpus.transforms is None else corpus.transforms

    def acting_transforms(self, corpus: CorpusConfig) -> list[str]:
        """The corpus's transforms, without the prompt-end marker where the loss would ignore it."""
        marks = self.marks_prompts and not corpus.path_txt
        return [name for name in self.transforms_of(corpus) if marks or name != PROMPT_END]

    @property
    def marks_prompts(self) -> bool:
        return self.uses(PROMPT_END) and self.training.zero_out_prompt_loss and not self.model.has_encoder

    def uses(self, transform: str) -> bool:
        return any(transform in self.transforms_of(corpus) for corpus in self.data.values())

    @property
    def tokenizer(self) -> str | None:
        """The name of the tokenizing transform. None means that text is split at spaces."""
        return next(filter(self.uses, TOKENIZERS), None)

    @property
    def builds_tokenizer(self) -> bool:
        """False if the tokenizer and its vocabulary come from another model."""
        is_new = not self.training.train_from or self.training.update_vocab
        return is_new and self.tokenizer != "huggingface_tokenize"

    @property
    def reads_prompts(self) -> bool:
        """Whether a corpus may hold prompts, which a language model reads but is not trained on."""
        has_pairs = any(each.has_answers for each in self.data.values())
        return self.marks_prompts or (has_pairs and not self.model.has_encoder)

    @property
    def awaits_model(self) -> bool:
        """Whether the architecture is still to be read from `train_from`."""
        return bool(self.training.train_from) and not self.model.given("architecture")

    @property
    def tokenizer_folder(self) -> Path:
        """Where tokenizer files go that the recipe needs but does not name."""
        return Path(self.training.model_path, "tokenizer")

    @property
    def subword_options(self) -> SubwordConfig:
        """The options of the subword tokenizer in use, or of `sentencepiece` if there is none."""
        return self.transforms_configs.of(next(filter(self.uses, SUBWORD_TOKENIZERS), "sentencepiece"))

    def subword_model_path(self, side: Side) -> Path:
        named = self.subword_options.model(side)
        stem = "shared" if self.share_vocab or not self.model.has_encoder else side
        return Path(named) if named else self.tokenizer_folder / f"{stem}.model"

    def vocabulary_side(self, side: Side) -> Side:
        """The side whose keys define the vocabulary of `side`."""
        return "src" if self.share_vocab else side

    def vocabulary_path(self, side: Side) -> Path | None:
        """The vocabulary file, or None if the SentencePiece model's pieces are the vocabulary."""
        side = self.vocabulary_side(side)
        if named := getattr(self, f"{side}_vocab"):
            return Path(named)
        if self.uses("sentencepiece"):
            return None
        return self.tokenizer_folder / f"{side}.vocab"

    def sample_path(self, corpus: str, side: Side) -> Path:
        assert self.save_data
        return Path(self.save_data, f"{corpus.replace('/', '_')}.{side}")
