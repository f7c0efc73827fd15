"""The optimizers that a recipe may name. Their rules need torch, so they are given by their paths."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OptimizerKind:
    """A rule is a `Rule` in `trainkit.optim`, as `module.Class`.

    for_tables, for_block_matrices: rules that take those parameters over.
    keys: the recipe's keys that it reads, and that some other optimizer does not.
    usual_rate: None if the default rate of 1 is a usual one.
    needs_whole_tensors: why it would make other updates on a part of a tensor, if it would.
    """

    rule: str
    keys: tuple[str, ...] = ()
    usual_rate: float | None = 0.001
    for_tables: str | None = None
    for_block_matrices: str | None = None
    needs_whole_tensors: str | None = None


_ADAM_KEYS = ("adam_beta1", "adam_beta2", "adam_eps")
_BY_MEANS = "takes means over the rows, the columns and the whole of each matrix"
_IN_BLOCKS = "rounds its moments in blocks that run across the rows of a whole matrix"

OPTIMIZERS = {
    "sgd": OptimizerKind("rules.Sgd", usual_rate=None),
    "adagrad": OptimizerKind("rules.Adagrad", ("adagrad_accumulator_init",), usual_rate=0.1),
    "adadelta": OptimizerKind("rules.Adadelta", usual_rate=None),
    "adam": OptimizerKind("rules.Adam", _ADAM_KEYS),
    "adamw": OptimizerKind("rules.AdamW", _ADAM_KEYS),
    "sparseadam": OptimizerKind("rules.Adam", _ADAM_KEYS, for_tables="rules.SparseAdam"),
    "adafactor": OptimizerKind("rules.Adafactor", usual_rate=0.01, needs_whole_tensors=_BY_MEANS),
    "adamw8bit": OptimizerKind("compact.AdamW8bit", _ADAM_KEYS, needs_whole_tensors=_IN_BLOCKS),
    "pagedadamw8bit": OptimizerKind("compact.PagedAdamW8bit", _ADAM_KEYS, needs_whole_tensors=_IN_BLOCKS),
    "pagedadamw32bit": OptimizerKind("compact.PagedAdamW32bit", _ADAM_KEYS),
    "muon": OptimizerKind(
        "rules.AdamW", (*_ADAM_KEYS, "muon_momentum", "muon_iterations"), for_block_matrices="muon.Muon"
    ),
}
