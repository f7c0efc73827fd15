"""Train transformers from a YAML recipe: one recipe, any hardware, the same model.

The names in `__all__` are public, and so are the three exceptions as `trainkit.errors.NAME`. Every module
below this package is private, and may change in any release.
"""

import importlib as _importlib
import typing as _typing

from trainkit import errors as errors

# Type checkers read these imports. At run time a name loads on first use, so that `--help` pays for none.
if _typing.TYPE_CHECKING:
    from trainkit.api.chat import Chat as Chat
    from trainkit.api.check import Plan as Plan
    from trainkit.api.check import Preview as Preview
    from trainkit.api.check import check as check
    from trainkit.api.check import preview as preview
    from trainkit.api.check import schema as schema
    from trainkit.api.evaluate import evaluate as evaluate
    from trainkit.api.export import export as export
    from trainkit.api.filter import filter as filter
    from trainkit.api.init import init as init
    from trainkit.api.merge import merge as merge
    from trainkit.api.multi_node import MultiNodeTrainer as MultiNodeTrainer
    from trainkit.api.predict import predict as predict
    from trainkit.api.quantize import quantize as quantize
    from trainkit.api.report import report as report
    from trainkit.api.score import score as score
    from trainkit.api.sequence import SequenceChunk as SequenceChunk
    from trainkit.api.sequence import SequenceParallelism as SequenceParallelism
    from trainkit.api.serve import serve as serve
    from trainkit.api.tasks import evaluate_tasks as evaluate_tasks
    from trainkit.api.train import build_vocab as build_vocab
    from trainkit.api.train import load_recipe as load_recipe
    from trainkit.api.train import serve_rendezvous as serve_rendezvous
    from trainkit.api.train import train as train
    from trainkit.api.trainer import StepResult as StepResult
    from trainkit.api.trainer import Trainer as Trainer
    from trainkit.config.recipe import Recipe as Recipe
    from trainkit.config.sections.distributed import MultiNodeConfig as MultiNodeConfig
    from trainkit.config.sections.distributed import SequenceParallelConfig as SequenceParallelConfig
    from trainkit.config.sections.training import TrainingConfig as TrainingConfig
    from trainkit.config.sections.transform_options import TransformOptions as TransformOptions
    from trainkit.data.transforms.base import TextTransform as TextTransform
    from trainkit.data.transforms.base import TokenTransform as TokenTransform
    from trainkit.errors import Interrupted as Interrupted
    from trainkit.errors import RunError as RunError
    from trainkit.errors import UserError as UserError
    from trainkit.objectives.base import Objective as Objective
    from trainkit.objectives.base import Term as Term
    from trainkit.records import Batch as Batch
    from trainkit.training.rank import TrainResult as TrainResult
else:
    _NAMES_BY_MODULE = {
        "api.chat": ["Chat"],
        "api.check": ["check", "preview", "schema", "Plan", "Preview"],
        "api.evaluate": ["evaluate"],
        "api.export": ["export"],
        "api.filter": ["filter"],
        "api.init": ["init"],
        "api.merge": ["merge"],
        "api.multi_node": ["MultiNodeTrainer"],
        "api.predict": ["predict"],
        "api.quantize": ["quantize"],
        "api.report": ["report"],
        "api.score": ["score"],
        "api.sequence": ["SequenceChunk", "SequenceParallelism"],
        "api.serve": ["serve"],
        "api.tasks": ["evaluate_tasks"],
        "api.train": ["load_recipe", "build_vocab", "serve_rendezvous", "train"],
        "api.trainer": ["StepResult", "Trainer"],
        "config.recipe": ["Recipe"],
        "config.sections.distributed": ["MultiNodeConfig", "SequenceParallelConfig"],
        "config.sections.training": ["TrainingConfig"],
        "config.sections.transform_options": ["TransformOptions"],
        "data.transforms.base": ["TextTransform", "TokenTransform"],
        "errors": ["Interrupted", "RunError", "UserError"],
        "objectives.base": ["Objective", "Term"],
        "records": ["Batch"],
        "training.rank": ["TrainResult"],
    }
    _MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'trainkit' has no attribute {name!r}")
        return getattr(_importlib.import_module(f"trainkit.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]
