"""The `objective:` section, whose keys are those of the objective that `type` names."""

from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pkgutil import iter_modules
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticKnownError

from trainkit.config.loading.diagnostics import diagnose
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


def _known(name: str) -> str:
    if name not in objective_names():
        raise PydanticKnownError("literal_error", {"expected": ", ".join(map(repr, objective_names()))})
    return name


class ObjectiveConfig(Section):
    """What training minimises. An objective's own options stand beside `type`."""

    model_config = ConfigDict(extra="allow")

    type: Annotated[str, AfterValidator(_known)] = option(
        DEFAULT_OBJECTIVE, "The objective. `sft` is supervised training, by cross-entropy."
    )

    @model_validator(mode="before")
    @classmethod
    def _type_options(cls, values: Any) -> Any:
        """Fills in the defaults, so that a run records them. Bad options stay, for `conflicts` to report."""
        name = values.get("type") if isinstance(values, dict) else None
        if name != DEFAULT_OBJECTIVE and name in objective_names():
            given = {key: value for key, value in values.items() if key != "type"}
            with suppress(ValidationError):
                return {"type": name} | objective_class(name).Options(**given).model_dump(mode="json")
        return values

    @property
    def options(self) -> Any:
        return objective_class(self.type).Options.model_validate(self.model_extra or {})

    def conflicts(self) -> Iterator[Diagnostic]:
        if self.type == DEFAULT_OBJECTIVE and not self.model_extra:
            return
        try:
            _ = self.options
        except ValidationError as invalid:
            for error in invalid.errors():
                yield Diagnostic(error["loc"], diagnose(objective_class(self.type).Options, error))
