"""Train transformers from a YAML recipe: one recipe, any hardware, the same model.

The names in `__all__` are public, and so are the three exceptions as `trainkit.errors.NAME`. Every module
below this package is private, and may change in any release.
"""

import importlib as _importlib
import typing as _typing

from trainkit import errors as errors

# Type checkers read these imports. At run time a name loads on first use, so that `--help` pays for none.
if _typing.TYPE_CHECKING:
    from trainkit.api.evaluating import evaluate as evaluate
    from trainkit.api.exporting import export as export
    from trainkit.api.inspection import check as check
    from trainkit.api.inspection import preview as preview
    from trainkit.api.inspection import schema as schema
    from trainkit.api.merging import merge as merge
    from trainkit.api.multi_node import MultiNodeTrainer as MultiNodeTrainer
    from trainkit.api.predicting import predict as predict
    from trainkit.api.quantizing import quantize as quantize
    from trainkit.api.recipes import load_recipe as load_recipe
    from trainkit.api.reporting import report as report
    from trainkit.api.results import Plan as Plan
    from trainkit.api.results import Preview as Preview
    from trainkit.api.sequence import SequenceChunk as SequenceChunk
    from trainkit.api.sequence import SequenceParallelism as SequenceParallelism
    from trainkit.api.templates import init as init
    from trainkit.api.trainer import StepResult as StepResult
    from trainkit.api.trainer import Trainer as Trainer
    from trainkit.api.training import build_vocab as build_vocab
    from trainkit.api.training import serve_rendezvous as serve_rendezvous
    from trainkit.api.training import train as train
    from trainkit.config.distributed import MultiNodeConfig as MultiNodeConfig
    from trainkit.config.recipe import Recipe as Recipe
    from trainkit.config.splits import SequenceParallelConfig as SequenceParallelConfig
    from trainkit.config.training import TrainingConfig as TrainingConfig
    from trainkit.config.transform_options import TransformOptions as TransformOptions
    from trainkit.data.transforms.base import TextTransform as TextTransform
    from trainkit.data.transforms.base import TokenTransform as TokenTransform
    from trainkit.errors import Interrupted as Interrupted
    from trainkit.errors import RunError as RunError
    from trainkit.errors import UserError as UserError
    from trainkit.records import Batch as Batch
    from trainkit.training.rank import TrainResult as TrainResult
else:
    _NAMES_BY_MODULE = {
        "api.evaluating": ["evaluate"],
        "api.exporting": ["export"],
        "api.inspection": ["check", "preview", "schema"],
        "api.merging": ["merge"],
        "api.multi_node": ["MultiNodeTrainer"],
        "api.predicting": ["predict"],
        "api.quantizing": ["quantize"],
        "api.recipes": ["load_recipe"],
        "api.reporting": ["report"],
        "api.results": ["Plan", "Preview"],
        "api.sequence": ["SequenceChunk", "SequenceParallelism"],
        "api.templates": ["init"],
        "api.trainer": ["StepResult", "Trainer"],
        "api.training": ["build_vocab", "serve_rendezvous", "train"],
        "config.distributed": ["MultiNodeConfig"],
        "config.recipe": ["Recipe"],
        "config.splits": ["SequenceParallelConfig"],
        "config.training": ["TrainingConfig"],
        "config.transform_options": ["TransformOptions"],
        "data.transforms.base": ["TextTransform", "TokenTransform"],
        "errors": ["Interrupted", "RunError", "UserError"],
        "records": ["Batch"],
        "training.rank": ["TrainResult"],
    }
    _HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'trainkit' has no attribute {name!r}")
        return getattr(_importlib.import_module(f"trainkit.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]
