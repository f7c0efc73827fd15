"""Train transformers from a YAML recipe: one recipe, any hardware, the same model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainkit.api.evaluating import evaluate
    from trainkit.api.exporting import export
    from trainkit.api.inspection import check, preview, schema
    from trainkit.api.merging import merge
    from trainkit.api.multi_node import MultiNodeTrainer
    from trainkit.api.predicting import predict
    from trainkit.api.quantizing import quantize
    from trainkit.api.recipes import load_recipe
    from trainkit.api.reporting import report
    from trainkit.api.sequence import SequenceChunk, SequenceParallelism
    from trainkit.api.templates import init
    from trainkit.api.trainer import StepResult, Trainer
    from trainkit.api.training import build_vocab, serve_rendezvous, train
    from trainkit.config.distributed import MultiNodeConfig
    from trainkit.config.recipe import Recipe
    from trainkit.config.splits import SequenceParallelConfig
    from trainkit.config.training import TrainingConfig
    from trainkit.config.transform_options import TransformOptions
    from trainkit.data.transforms.base import TextTransform, TokenTransform
    from trainkit.errors import UserError
    from trainkit.records import Batch

# Names load on first use, so that `trainkit --help` pays for none of them.
_HOMES = {
    "Batch": "records",
    "MultiNodeConfig": "config.distributed",
    "MultiNodeTrainer": "api.multi_node",
    "Recipe": "config.recipe",
    "SequenceChunk": "api.sequence",
    "SequenceParallelConfig": "config.splits",
    "SequenceParallelism": "api.sequence",
    "StepResult": "api.trainer",
    "TextTransform": "data.transforms.base",
    "TokenTransform": "data.transforms.base",
    "Trainer": "api.trainer",
    "TrainingConfig": "config.training",
    "TransformOptions": "config.transform_options",
    "UserError": "errors",
    "build_vocab": "api.training",
    "check": "api.inspection",
    "evaluate": "api.evaluating",
    "export": "api.exporting",
    "init": "api.templates",
    "load_recipe": "api.recipes",
    "merge": "api.merging",
    "predict": "api.predicting",
    "preview": "api.inspection",
    "quantize": "api.quantizing",
    "report": "api.reporting",
    "schema": "api.inspection",
    "serve_rendezvous": "api.training",
    "train": "api.training",
}

__all__ = [
    "Batch",
    "MultiNodeConfig",
    "MultiNodeTrainer",
    "Recipe",
    "SequenceChunk",
    "SequenceParallelConfig",
    "SequenceParallelism",
    "StepResult",
    "TextTransform",
    "TokenTransform",
    "Trainer",
    "TrainingConfig",
    "TransformOptions",
    "UserError",
    "build_vocab",
    "check",
    "evaluate",
    "export",
    "init",
    "load_recipe",
    "merge",
    "predict",
    "preview",
    "quantize",
    "report",
    "schema",
    "serve_rendezvous",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainkit' has no attribute {name!r}")
    return getattr(import_module(f"trainkit.{_HOMES[name]}"), name)
