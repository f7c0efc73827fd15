"""`check`, `preview` and `schema`, which write nothing. Their results are plain JSON values."""

from typing import Any, Literal, NotRequired, TypedDict, cast

from trainkit.api.train import RecipeSource, as_recipe
from trainkit.config.loading.compose import Overrides
from trainkit.errors import UserError


class CorpusPlan(TypedDict):
    """`share` is its part of the mix, and None for a validation set."""

    files: int
    lines: int
    share: float | None
    validates: bool


class BatchPlan(TypedDict):
    """`rows` and the tokens are a micro-batch's means. They are measured on the first bucket."""

    set_by: str
    micro_batches_per_step: list[int]
    rows: float
    source_tokens: float
    target_tokens: float
    supervised_tokens: float
    steps_per_epoch: float


class LayoutPlan(TypedDict):
    """`pipeline`, `data`, `sequence` and `tensor` are the sizes of the axes, whose product is `ranks`.

    `expert` ranks of the data and sequence axes divide each layer's experts.
    """

    ranks: int
    zero_stage: int
    shards: int
    replicas: int
    pipeline: int
    data: int
    sequence: int
    tensor: int
    expert: int
    stages: list[str]
    pipeline_bubble: float


class FitPlan(TypedDict):
    """How the largest micro-batch seen fits a rank's `limit_bytes`, which is None if that is unknown.

    `checkpointed_blocks` of a rank's `blocks` use activation checkpointing. `passes` is the number of slices
    in which that micro-batch is computed.
    """

    limit_bytes: int | None
    blocks: int
    checkpointed_blocks: int
    passes: int


class RankPlan(TypedDict):
    """`place` is its index on each axis, and `shard` the ZeRO shard that it holds. Bytes are by purpose.

    It holds shard `expert_shard` of the experts of expert-parallel rank `expert`.
    """

    rank: int
    place: dict[str, int]
    shard: int
    expert: int
    expert_shard: int
    memory_bytes: dict[str, int]
    bytes_sent_per_step: dict[str, int]


class ParameterShards(TypedDict):
    """`pipeline` lists the pipeline ranks that hold it, and `cuts` its shape on each tensor-parallel rank.

    ZeRO's shard s of `cuts[t]` is its rows from s * n to (s + 1) * n or its end, where n is `shard_rows[t]`.
    `expert` is the expert-parallel rank that holds it, or None if all do.
    """

    shape: list[int]
    pipeline: list[int]
    cuts: list[list[int]]
    shard_rows: list[int]
    expert: int | None


class PipelineAction(TypedDict):
    """`micro_batch` counts within one pipeline. Any beyond its share of the step are fillers."""

    direction: Literal["forward", "backward"]
    stage: int
    micro_batch: int


class RingTransfer(TypedDict):
    """All are ranks on the sequence axis. `chunks` are those whose keys and values are sent."""

    sender: int
    receiver: int
    chunks: list[int]


class Plan(TypedDict):
    """A run before it starts. Costs and schedules are for the largest size of a step.

    memory_bytes, bytes_sent_per_step: those of the rank that has most.
    shards: by parameter, except an adapter's frozen base.
    pipeline_actions: for each pipeline rank, its passes in order. Empty without a pipeline.
    ring_schedule: for each hop of ring attention, the transfers that happen at once. Empty without a ring.
    """

    recipe: dict[str, Any]
    model_path: str
    resumes_from: int | None
    backend: str
    device: str
    gpu_adapter: str | None
    compute_dtype: str
    context_length: int
    corpora: dict[str, CorpusPlan]
    files_to_build: list[str]
    vocabulary_sizes: dict[str, int]
    parameters: int
    trained_parameters: int
    active_parameters: int
    batches: BatchPlan
    layout: LayoutPlan
    fit: FitPlan
    memory_bytes: dict[str, int]
    bytes_sent_per_step: dict[str, int]
    ranks: list[RankPlan]
    shards: dict[str, ParameterShards]
    pipeline_actions: list[list[PipelineAction]]
    ring_schedule: list[list[RingTransfer]]


class Segment(TypedDict):
    text: str
    trained: bool


class Example(TypedDict):
    """`source` needs an encoder, `score` a `path_sco`, and `segments` a token that carries no loss.

    A pair has the `segments` of its chosen reply and `rejected_segments`, and the ids of both in turn.
    `label`, `margin` and `reference` are the row's, for the objectives that read them.
    """

    corpus: str
    source: NotRequired[list[str]]
    source_ids: NotRequired[list[int]]
    score: NotRequired[float]
    segments: NotRequired[list[Segment]]
    rejected_segments: NotRequired[list[Segment]]
    label: NotRequired[bool]
    margin: NotRequired[float]
    reference: NotRequired[str]
    input: list[str]
    input_ids: list[int]
    target: list[str]
    target_ids: list[int]
    labels: list[int]
    loss_mask: list[int]
    sequence_lengths: list[int]


class Preview(TypedDict):
    """`read` counts the first bucket's lines by corpus, and `dropped` its drops by corpus and reason."""

    examples: list[Example]
    read: dict[str, int]
    dropped: dict[str, dict[str, int]]


def check(recipe: RecipeSource, overrides: Overrides = ()) -> Plan:
    """Makes every check that `train` would, and returns the plan of the run as plain data.

    A tokenizer that does not exist yet is built in a temporary folder, so that the plan is the real one.
    For a recipe of OpenNMT-py it raises a `UserError` whose `conversion.text` is the equivalent recipe.
    """
    recipe = as_recipe(recipe, overrides)
    from trainkit.training.plan.check import plan_run

    return cast(Plan, plan_run(recipe))


def preview(recipe: RecipeSource, overrides: Overrides = (), *, count: int = 5) -> Preview:
    """`count` examples of the run's first bucket as the model sees them, and what that bucket drops."""
    recipe = as_recipe(recipe, overrides)
    if count < 0:
        raise UserError(f"cannot show {count} examples")
    from trainkit.training.plan.check import preview_run

    return cast(Preview, preview_run(recipe, count))


def schema() -> dict[str, Any]:
    """The JSON Schema of a recipe, for editors."""
    from trainkit.config.loading.resolved import recipe_schema

    return recipe_schema()
