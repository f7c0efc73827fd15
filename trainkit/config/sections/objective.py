"""The `objective:` section, whose keys are those of the objective that `type` names."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from inspect import isabstract
from pkgutil import iter_modules
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, model_validator

from trainkit.config.loading.diagnostics import check_choice, option_errors, typed_options
from trainkit.errors import UserError
from trainkit.options import Diagnostic, Section, option
from trainkit.records import Answer, Reading
from trainkit.user_code import NAMED_CODE, load_named

_PACKAGE = "trainkit.objectives"
DEFAULT_OBJECTIVE = "sft"

LOSS_KEYS = {"training.label_smoothing": "0", "training.lm_prior_lambda": "0", "model.add_estimator": "false"}
"""Keys elsewhere in a recipe that change the loss, each with the value that turns it off."""


@dataclass(frozen=True)
class Needs:
    """What an objective needs of a run. The defaults are those of supervised training.

    reference: whether it compares with the run's first weights, or with their `cached` log-probabilities.
    teacher: the model that it distils. reward_models: those that score its samples.
    samples, sample_tokens: how many replies it samples for each prompt, and their greatest length.
    updates: those that it makes from a step's examples.
    criterion: the validation metric that picks the best step, unless the recipe names another.
    has_twins: whether it computes each sequence twice.
    """

    reading: Reading = "supervised"
    reference: Literal["weights", "cached"] | None = None
    answer: Answer | None = None
    teacher: str | None = None
    reward_models: tuple[str, ...] = ()
    samples: int = 0
    sample_tokens: int = 0
    updates: int = 1
    criterion: str = "ppl"
    has_dropout: bool = True
    has_score: bool = False
    has_twins: bool = False
    is_model_parallel: bool = True


def objective_names() -> list[str]:
    """From the package's file names, since importing an objective loads torch."""
    modules = iter_modules(import_module(_PACKAGE).__path__)
    return [each.name for each in modules if each.name != "base" and not each.ispkg]


def _check_name(name: str) -> str:
    if not NAMED_CODE.fullmatch(name):
        return check_choice(name, [*objective_names(), "FILE.py:NAME"])
    try:
        objective_class(name)
    except UserError as error:
        raise ValueError(str(error)) from error
    return name


def _is_known(name: Any) -> bool:
    try:
        return isinstance(name, str) and bool(_check_name(name))
    except ValueError:
        return False


def objective_class(name: str) -> Any:
    base = import_module(f"{_PACKAGE}.base").Objective
    if NAMED_CODE.fullmatch(name):
        if not (isinstance(named := load_named(name), type) and issubclass(named, base)) or isabstract(named):
            raise UserError(f"{name} must be a subclass of trainkit.Objective, with a `loss` method")
        return named
    module = import_module(f"{_PACKAGE}.{name}")
    classes = (each for each in vars(module).values() if isinstance(each, type) and issubclass(each, base))
    found = [each for each in classes if each.__module__ == module.__name__]
    if len(found) != 1:
        raise TypeError(f"{module.__name__} must define one subclass of Objective, not {len(found)}")
    return found[0]


class ObjectiveConfig(Section):
    """What training minimises. An objective's own options stand beside `type`."""

    model_config = ConfigDict(extra="allow")

    type: Annotated[str, AfterValidator(_check_name)] = option(
        DEFAULT_OBJECTIVE,
        "`sft` is supervised. The others are `rdrop`, `dpo`, `cpo`, `orpo`, `kto`, `reward`, `grpo`,"
        " `distill`, and your own as `FILE.py:NAME`.",
    )

    @model_validator(mode="before")
    @classmethod
    def _type_options(cls, values: Any) -> Any:
        name = values.get("type") if isinstance(values, dict) else None
        if name != DEFAULT_OBJECTIVE and _is_known(name):
            given = {key: value for key, value in values.items() if key != "type"}
            return {"type": name} | typed_options(objective_class(str(name)).Options, given)
        return values

    @property
    def options(self) -> Any:
        return objective_class(self.type).Options.model_validate(self.model_extra or {})

    @property
    def _is_valid(self) -> bool:
        return not any(self.conflicts())

    @property
    def needs(self) -> Needs:
        if self.type == DEFAULT_OBJECTIVE:
            return Needs()
        kind = objective_class(self.type)
        # Faulty options are reported by themselves.
        needs: Needs = kind.needs(self.options if self._is_valid else kind.Options.model_construct())
        return needs

    def conflicts(self) -> Iterator[Diagnostic]:
        if self.type != DEFAULT_OBJECTIVE or self.model_extra:
            yield from option_errors(self.type, objective_class(self.type).Options, self.model_extra or {})

    def warnings(self) -> Iterator[Diagnostic]:
        if self.type != DEFAULT_OBJECTIVE and self._is_valid:
            yield from self.options.warnings()
