"""Finds the outputs of a recipe that are among its inputs."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from trainkit.config.paths import files_named, is_on_hub
from trainkit.config.recipe import Recipe
from trainkit.config.section import Diagnostic, Section
from trainkit.errors import UserError

_VOCAB = "a vocabulary"


def overwritten_inputs(section: Section, recipe_files: Iterable[Path] = ()) -> Iterator[Diagnostic]:
    if not isinstance(section, Recipe):
        return
    # Most outputs are new files, and a corpus may have thousands.
    outputs = [(key, path) for key, path in _outputs(section) if os.path.isfile(path)]  # noqa: PTH113
    inputs = [*_inputs(section), *(("the recipe", each) for each in recipe_files)] if outputs else []
    for key, output in outputs:
        others = (what for what, path in inputs if _are_one_file(output, path))
        if what := next((each for each in others if not (key.endswith("_vocab") and each == _VOCAB)), None):
            yield Diagnostic(key, f"could write to {output}, which is also {what}; name another place")


def _outputs(recipe: Recipe) -> Iterator[tuple[str, Path]]:
    yield from (
        (key, Path(path)) for key in ("src_vocab", "tgt_vocab", "log_file") if (path := getattr(recipe, key))
    )
    for name in recipe.training_corpora if recipe.n_sample and recipe.save_data else ():
        yield from (("save_data", recipe.sample_path(name, side)) for side in recipe.sides)


def _inputs(recipe: Recipe) -> Iterator[tuple[str, Path]]:
    for name, corpus in recipe.data.items():
        patterns = (each for own in corpus.paths.values() for each in own if not is_on_hub(each))
        with suppress(UserError):  # A missing file is reported by itself.
            yield from ((f"text of corpus {name}", each) for each in files_named(patterns))
    training = recipe.training
    named = {
        _VOCAB: [recipe.src_vocab, recipe.tgt_vocab],
        "a subword model": list(map(recipe.subword_options.model, recipe.sides)),
        "the chat template": [recipe.chat_template],
        "a table of word vectors": [training.pre_word_vecs_enc, training.pre_word_vecs_dec],
    }
    yield from ((what, Path(each)) for what, paths in named.items() for each in paths if each)


def _are_one_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except (OSError, ValueError):  # A chat template may be text that is no file's name.
        return False
