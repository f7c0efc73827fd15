"""What happens at which step, and when a run is over."""

from dataclasses import dataclass

from trainkit.config.recipe import Recipe
from trainkit.model.dropout import Dropout
from trainkit.optim.schedules import value_at
from trainkit.training.progress import Progress


@dataclass(frozen=True)
class StepSchedule:
    recipe: Recipe

    def micro_batches_at(self, step: int) -> int:
        training = self.recipe.training
        return value_at(step, training.step_sizes, training.accum_steps)

    def dropout_at(self, step: int) -> Dropout:
        training = self.recipe.training
        rate = value_at(step, training.dropout, training.dropout_steps)
        attention_rate = value_at(step, training.attention_dropout, training.dropout_steps)
        return Dropout(
            rate, attention_rate, (self.recipe.seed, step), activation_rate=training.activation_dropout
        )

    def reports_at(self, step: int) -> bool:
        return _is_due(step, self.recipe.report_every)

    def validates_at(self, step: int) -> bool:
        return _is_due(step, self.recipe.training.valid_steps)

    def saves_at(self, step: int) -> bool:
        training = self.recipe.training
        return _is_due(step, training.save_checkpoint_steps) or _is_due(step, training.keep_checkpoint_every)

    def saves_after(self, unsaved_seconds: float) -> bool:
        return 0 < 60 * self.recipe.training.save_checkpoint_minutes <= unsaved_seconds

    def shows_ranks_at(self, step: int) -> bool:
        return self.recipe.training.gpu_verbose_level > 0 and self.reports_at(step)

    def reason_to_end(self, progress: Progress) -> str | None:
        training = self.recipe.training
        if training.step_limit is not None and progress.step >= training.step_limit:
            return f"train_steps is {training.step_limit}"
        if progress.step == progress.data_ends_at:
            return self.data_is_used_up
        if training.early_stopping and progress.ranking.waited >= training.early_stopping:
            return (
                f"early stopping: no better {self.recipe.criterion} in {progress.ranking.waited} validations"
            )
        return None

    @property
    def data_is_used_up(self) -> str:
        return f"the data has been read {self.recipe.training.passes} time(s)"


def _is_due(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0
