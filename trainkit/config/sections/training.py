"""The `training:` section. It is flat in the file, and split here into one class for each subject."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import Field

from trainkit.config.sections.adapters import AdapterConfig
from trainkit.config.sections.metrics import Criterion
from trainkit.config.sections.optimizer import OptimizerConfig
from trainkit.config.sections.runtime import RuntimeConfig
from trainkit.options import Count, Diagnostic, Integer, OneOrMore, Positive, Rate, Section, Text, option
from trainkit.specs.backend import Backend

# Each key that changes over a run, and the key that lists the steps at which it does.
_SCHEDULES = {
    "accum_count": "accum_steps",
    "dropout": "dropout_steps",
    "attention_dropout": "dropout_steps",
    "estim_loss_lambda": "estim_loss_lambda_steps",
}


class BatchingConfig(Section):
    """How examples become micro-batches."""

    data_type: str | None = option("text", "The kind of data. Only `text` is supported.")
    batch_size: Positive = option(64, "The size of a micro-batch, in the unit of `batch_type`.")
    batch_type: Literal["sents", "tokens"] = option(
        "sents", "Count examples, or the unpadded tokens on a micro-batch's longer side."
    )
    batch_size_multiple: Positive = option(1, "Rounds a micro-batch's rows down to a multiple of this.")
    valid_batch_size: Positive = option(32, "The size of a validation batch, in the unit of `batch_type`.")
    bucket_size: Positive = option(
        262144, "Lines that are read together, sorted by length and batched. Unset: at most 64 MiB of them."
    )
    bucket_size_init: Integer = option(-1, "If positive, the size of the first bucket.")
    bucket_size_increment: Count = option(0, "Growth of each bucket from `bucket_size_init` on.")
    context_length: Positive | None = option(
        None, "The maximum sequence length, and the packing window. Unset: the model's limit, else 512."
    )
    overlong: Literal["drop", "truncate"] = option(
        "drop", "What happens to an example longer than `context_length` or the token budget."
    )
    num_workers: Count = option(2, "Data-loading processes. With 0, the training process tokenizes.")
    prefetch_factor: Positive = option(200, "Micro-batches that the workers prefetch, up to 256 MiB.")

    def conflicts(self) -> Iterator[Diagnostic]:
        yield from super().conflicts()
        if self.data_type not in ("text", None):
            yield Diagnostic("data_type", f"`{self.data_type}` is not offered: trainkit trains on text")
        if self.batch_type == "sents" and self.batch_size_multiple > self.batch_size:
            message = f"is more than batch_size ({self.batch_size}), so no rows would be left"
            yield Diagnostic("batch_size_multiple", message, ("batch_size", "batch_type"))

    def warnings(self) -> Iterator[Diagnostic]:
        yield from super().warnings()
        if self.bucket_size_init <= 0:
            yield from self.unused("without a positive bucket_size_init", "bucket_size_increment")
        if self.num_workers == 0:
            yield from self.unused("with num_workers: 0", "prefetch_factor")


class LossConfig(Section):
    """The loss."""

    normalization: Literal["sents", "tokens"] = option(
        "sents", "Divide the summed loss by the step's examples, or by its supervised tokens."
    )
    label_smoothing: Rate = option(0.0, "The probability mass that is spread over all other tokens.")
    zero_out_prompt_loss: bool = option(
        False,
        "Mask prompt tokens in the loss, as in SFT. Unset: on for prompts and conversations, not pairs.",
    )
    router_aux_loss_coef: float | None = option(
        None, "The weight of the experts' balancing loss. Unset: a Hugging Face model's, else 0.01.", ge=0
    )
    lm_prior_model: str | None = option(None, "A frozen language model, as a KL prior on the output.")
    lm_prior_lambda: float = option(0.0, "The weight of the language-model prior.", ge=0)
    lm_prior_tau: float = option(1.0, "The temperature of the language-model prior.", gt=0)
    estim_loss_lambda: OneOrMore[Annotated[float, Field(ge=0)]] = option(
        [1.0], "The weights of the estimator's loss."
    )
    estim_loss_lambda_steps: OneOrMore[Count] = option(
        [0], "Steps after which each estimator weight applies."
    )
    score_threshold: float = option(0.68, "Keep examples whose `path_sco` score is at least this.")
    log_attention_entropy: bool = option(True, "Report the entropy of attention.")
    attention_entropy_types: list[str] | None = option(None, "The kinds of attention to report on.")
    attention_entropy_layers: list[Count] | None = option(None, "The layers to report on.")
    attention_entropy_aggregation: Literal["mean", "max", "min"] = option(
        "mean", "How the entropies of types and layers are combined."
    )

    @property
    def balancing_weight(self) -> float:
        return 0.01 if self.router_aux_loss_coef is None else self.router_aux_loss_coef

    @property
    def masks_prompts(self) -> bool | None:
        """None leaves it to the kind of data."""
        return self.zero_out_prompt_loss if self.given("zero_out_prompt_loss") else None

    def warnings(self) -> Iterator[Diagnostic]:
        yield from super().warnings()
        if not self.lm_prior_model:
            yield from self.unused("without lm_prior_model", "lm_prior_lambda", "lm_prior_tau")
        elif not self.lm_prior_lambda:
            yield from self.unused("while lm_prior_lambda is 0", "lm_prior_model", "lm_prior_tau")
        if not self.log_attention_entropy:
            keys = ("attention_entropy_types", "attention_entropy_layers", "attention_entropy_aggregation")
            yield from self.unused("without log_attention_entropy", *keys)


class WeightsConfig(Section):
    """Initialization, freezing, activation checkpointing and weight averaging."""

    param_init_method: Literal["xavier_uniform", "uniform", "normal"] = option(
        "uniform", "How weights are initialized. Norm layers always start as the identity."
    )
    param_init: float = option(
        0.1,
        "The bound of `uniform`, or the standard deviation of `normal`. 0 keeps each layer's default.",
        ge=0,
    )
    train_from: str | None = option(
        None, "The model to fine-tune: a run, a model folder, a Hugging Face folder or `hub/name@revision`."
    )
    backend: Backend = option(
        "auto", "What runs `train_from`'s model. `auto` is `native` where that can, and else `transformers`."
    )
    update_vocab: bool = option(False, "Give the `train_from` model the recipe's vocabulary.")
    allow_unknown_characters: bool = option(
        False, "Train on text that `train_from`'s tokenizer maps to its unknown token."
    )
    freeze_encoder: bool = option(False, "Freeze the encoder.")
    freeze_decoder: bool = option(False, "Freeze the decoder and the LM head.")
    pre_word_vecs_enc: str | None = option(
        None, "Initial source embeddings: GloVe or word2vec text, or a matrix in the vocabulary's order."
    )
    pre_word_vecs_dec: str | None = option(None, "`pre_word_vecs_enc` for the target, or a language model.")
    use_ckpting: OneOrMore[Literal["mha", "ffn", "lora", "block"]] = option(
        [], "Activation checkpointing: what to recompute in the backward pass."
    )
    average_decay: float = option(
        0.0, "Weight averaging (EMA): the newest weights' minimum share. 0 is off.", ge=0, le=1
    )
    average_every: Positive = option(1, "Updates between two changes of the weight average.")

    def warnings(self) -> Iterator[Diagnostic]:
        yield from super().warnings()
        if self.param_init_method == "xavier_uniform":
            yield from self.unused("with xavier_uniform", "param_init")
        if not self.average_decay:
            yield from self.unused("without average_decay", "average_every")


class TrainingConfig(
    RuntimeConfig, OptimizerConfig, AdapterConfig, BatchingConfig, LossConfig, WeightsConfig
):
    """How the model is trained."""

    train_steps: Count = option(
        100000, "The number of updates. With `epochs` or `single_pass`, it limits the run only if it is set."
    )
    epochs: Positive | None = option(None, "Stop after this many passes over every corpus.")
    single_pass: bool = option(False, "Stop once each example has been seen.")
    micro_batches_per_step: OneOrMore[Positive] | None = option(
        None, "Micro-batches in an update, on any number of ranks. It pairs with `accum_steps`."
    )
    accum_count: OneOrMore[Positive] = option([1], "Gradient accumulation steps, per data-parallel rank.")
    accum_steps: OneOrMore[Count] = option([0], "Steps after which each accumulation count applies.")
    dropout: OneOrMore[Rate] = option(
        [0.3], "Dropout on the embeddings, and on the outputs of attention and the MLP."
    )
    activation_dropout: Rate | None = option(
        None, "Dropout on the MLP's hidden layer. Unset: a Hugging Face model's, else `dropout`."
    )
    embedding_dropout: Rate | None = option(
        None, "Dropout on the embeddings. Unset: a Hugging Face model's, else `dropout`."
    )
    attention_dropout: OneOrMore[Rate] = option([0.1], "Dropout on attention weights.")
    dropout_steps: OneOrMore[Count] = option([0], "Steps after which each pair of dropout rates applies.")
    max_grad_norm: float = option(5, "Gradient clipping: the maximum global L2 norm. 0 is off.", ge=0)
    valid_steps: Count = option(10000, "Updates between validations. The last step is always validated.")
    early_stopping: Count = option(0, "Stop after this many validations with no better score. 0 is off.")
    early_stopping_criteria: Criterion | None = option(
        None,
        "The score that picks the best step and stops early. It may be any metric of `valid_metrics`, and"
        " `accuracy` is by token. Unset: `ppl`, or the objective's own.",
    )
    model_path: Text = option("model", "The run folder. Training again resumes the run in it.")
    save_checkpoint_steps: Count = option(5000, "Updates between saves. The last step is always saved.")
    save_checkpoint_minutes: float = option(
        0.0, "Also save when this long has passed since the last save. 0 is off.", ge=0
    )
    keep_checkpoint_every: Count = option(
        0, "Save each step that is a multiple of this, and never prune it. 0 is off."
    )
    keep_checkpoint: Integer = option(-1, "The newest checkpoints to keep, besides the best. -1 keeps all.")
    keep_best: Positive = option(1, "The checkpoints with the best validation scores to save and keep.")
    save_format: Literal["pytorch", "safetensors"] = option(
        "safetensors", "The file format of saved weights. `pytorch` also writes a plain state dict."
    )

    def get_model_path(self) -> str:
        """The folder that the weights come from."""
        return self.train_from or self.model_path

    @property
    def passes(self) -> int | None:
        """The number of epochs, or None if only `train_steps` ends the run."""
        return 1 if self.single_pass else self.epochs

    @property
    def has_eoles_cosine(self) -> bool:
        """Whether this is a cosine schedule set by eole's keys alone, so that its formula applies."""
        return self.decay_method == "cosine" and self.warmup_ratio is None and not self.passes

    @property
    def step_sizes(self) -> list[int]:
        """The micro-batches in an update, for each entry of `accum_steps`."""
        data_ranks = self.parallel_dims(self.world_size).data
        return self.micro_batches_per_step or [count * data_ranks for count in self.accum_count]

    def idle_ranks(self, ranks: int) -> Iterator[str]:
        """What to say if a step's micro-batches cannot keep that many ranks busy."""
        dims, cost = self.parallel_dims(ranks), "avoids that, but trains another model"
        if size := next((size for size in self.step_sizes if size % dims.data), None):
            who = "data-parallel ranks" if dims.is_split else "ranks"
            advice = f"A micro_batches_per_step that is a multiple of {dims.data} {cost}"
            if (most := max(self.step_sizes)) < dims.data:
                fewer = most * dims.ranks // dims.data
                advice = f"A world_size of {fewer} trains the same model, and leaves no rank idle throughout"
            yield (
                f"A step's {size} micro-batch(es) do not divide among {dims.data} {who}, so"
                f" {-size % dims.data} will wait for the others. {advice}"
            )
        shares = [-(-size // dims.data) for size in self.step_sizes]
        if local := next((share for share in shares if self.scheduled(share) > share), None):
            yield (
                f"The {self.pipeline_schedule} schedule needs {self.scheduled(local)} micro-batches, so each"
                f" pipeline's {local} are padded with dummy micro-batches. A micro_batches_per_step of"
                f" {self.scheduled(local) * dims.data} {cost}"
            )

    def checkpointed_parts(self, sequence_ranks: int) -> frozenset[str]:
        """The parts under activation checkpointing, by their names in `use_ckpting`."""
        by_level = {"feed_forward": ["ffn"], "block": ["block"], None: []}[self.sequence_parallel.recomputes]
        parts = frozenset([*self.use_ckpting, *(by_level if sequence_ranks > 1 else [])])
        return frozenset(["block"]) if "block" in parts else parts

    @property
    def step_limit(self) -> int | None:
        """The last update, or None if only the end of the data ends the run."""
        if self.passes and not (self.given("train_steps") and self.train_steps):
            return None
        return self.train_steps

    def conflicts(self) -> Iterator[Diagnostic]:
        yield from super().conflicts()
        yield from self._schedule_conflicts()
        if self.train_steps == 0 and not self.passes:
            yield Diagnostic("train_steps", "0 needs epochs or single_pass", ("epochs", "single_pass"))
        if self.single_pass and self.epochs not in (None, 1):
            yield Diagnostic("single_pass", f"contradicts epochs: {self.epochs}; keep one of the two")
        if self.early_stopping and not self.valid_steps:
            yield Diagnostic("early_stopping", "needs validations, but valid_steps is 0", ("valid_steps",))
        if self.keep_checkpoint == 0 or self.keep_checkpoint < -1:
            yield Diagnostic("keep_checkpoint", "must be at least 1, or -1 to keep all checkpoints")
        if self.update_vocab and not (self.train_from and self.reset_optim in ("states", "all")):
            message = "needs train_from, and a reset_optim of `states` or `all`"
            yield Diagnostic("update_vocab", message, ("train_from", "reset_optim"))
        if self.adapts and not self.train_from:
            key = next(
                name for name in ("lora_layers", "lora_embedding", "quant_layers") if getattr(self, name)
            )
            yield Diagnostic(key, "freezes the base model, so it needs train_from", ("train_from",))
        if self.lora_embedding and (self.freeze_encoder or self.freeze_decoder):
            yield Diagnostic("lora_embedding", "cannot be combined with freeze_encoder or freeze_decoder")

    def _schedule_conflicts(self) -> Iterator[Diagnostic]:
        schedules = dict(_SCHEDULES)
        if self.micro_batches_per_step is not None:
            schedules["micro_batches_per_step"] = schedules.pop("accum_count")
            if self.given("accum_count"):
                yield Diagnostic(
                    "accum_count", "cannot be combined with micro_batches_per_step; keep one of the two"
                )
        for name, steps_name in schedules.items():
            values, steps = getattr(self, name), getattr(self, steps_name)
            if len(values) != len(steps):
                message = f"has {len(values)} value(s) but {steps_name} has {len(steps)}; give one for each"
                yield Diagnostic(name, message, (steps_name, "micro_batches_per_step"))
        for steps_name in dict.fromkeys(schedules.values()):
            steps = getattr(self, steps_name)
            if steps[:1] != [0] or any(later <= earlier for earlier, later in pairwise(steps)):
                yield Diagnostic(steps_name, "must start at 0 and rise, as in [0, 1000, 5000]")

    def warnings(self) -> Iterator[Diagnostic]:
        yield from super().warnings()
        if not self.train_from:
            yield from self.unused("without train_from", "reset_optim", "allow_unknown_characters")
        if "lora" in self.use_ckpting and not self.lora_layers:
            yield Diagnostic("use_ckpting", "`lora` has no effect without lora_layers")
        if (
            self.given("self_attn_backend")
            and self.self_attn_backend == "flash"
            and all(self.attention_dropout)
        ):
            yield Diagnostic("self_attn_backend", "has no effect on training with attention_dropout")
        limit = self.step_limit
        if limit is not None and self.warms_up and self.warmup_for(limit) > limit:
            message = f"the warm-up ({self.warmup_steps} steps) outlasts the run ({limit} steps)"
            yield Diagnostic("warmup_steps", message)
        if limit is not None and self.average_decay and self.average_every > limit:
            yield Diagnostic("average_every", "outlasts the run, so the saved model keeps its first weights")
