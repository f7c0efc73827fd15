"""The `objective:` section, whose keys are those of the objective that `type` names."""

from collections.abc import Iterator
from importlib import import_module
from pkgutil import iter_modules
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, model_validator

from trainkit.config.loading.diagnostics import check_choice, option_errors, typed_options
from trainkit.options import Diagnostic, Section, option

_PACKAGE = "trainkit.objectives"
DEFAULT_OBJECTIVE = "sft"

LOSS_KEYS = {"training.label_smoothing": "0", "training.lm_prior_lambda": "0", "model.add_estimator": "false"}
"""Keys elsewhere in a recipe that change the loss, each with the value that turns it off."""


def objective_names() -> list[str]:
    """From the package's file names, since importing an objective loads torch."""
    return [each.name for each in iter_modules(import_module(_PACKAGE).__path__) if each.name != "base"]


def objective_class(name: str) -> Any:
    module, base = import_module(f"{_PACKAGE}.{name}"), import_module(f"{_PACKAGE}.base").Objective
    classes = (each for each in vars(module).values() if isinstance(each, type) and issubclass(each, base))
    found = [each for each in classes if each.__module__ == module.__name__]
    if len(found) != 1:
        raise TypeError(f"{module.__name__} must define one subclass of Objective, not {len(found)}")
    return found[0]


class ObjectiveConfig(Section):
    """What training minimises. An objective's own options stand beside `type`."""

    model_config = ConfigDict(extra="allow")

    type: Annotated[str, AfterValidator(lambda name: check_choice(name, objective_names()))] = option(
        DEFAULT_OBJECTIVE, "The objective. `sft` is supervised training, by cross-entropy."
    )

    @model_validator(mode="before")
    @classmethod
    def _type_options(cls, values: Any) -> Any:
        name = values.get("type") if isinstance(values, dict) else None
        if name != DEFAULT_OBJECTIVE and name in objective_names():
            given = {key: value for key, value in values.items() if key != "type"}
            return {"type": name} | typed_options(objective_class(name).Options, given)
        return values

    @property
    def options(self) -> Any:
        return objective_class(self.type).Options.model_validate(self.model_extra or {})

    def conflicts(self) -> Iterator[Diagnostic]:
        if self.type != DEFAULT_OBJECTIVE or self.model_extra:
            yield from option_errors(self.type, objective_class(self.type).Options, self.model_extra or {})
