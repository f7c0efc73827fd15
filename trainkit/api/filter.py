"""`trainkit.filter`: writes a recipe's training corpora, cleaned, with a report and a recipe for them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from trainkit.api.models import decoding_config, load_model
from trainkit.api.train import RecipeSource, as_recipe
from trainkit.config.loading.compose import Overrides
from trainkit.config.recipe import Recipe
from trainkit.config.sections.data import is_validation
from trainkit.config.sections.tokenizers import Side
from trainkit.data.corpus.corpora import Corpora, Corpus
from trainkit.data.corpus.sources import local_file
from trainkit.errors import UserError
from trainkit.filtering.cleaner import DROPPED_FILE, RULES, Cleaner, held_out_fingerprints
from trainkit.filtering.languages import checked_codes, identifier
from trainkit.formats.opening import open_model
from trainkit.options import guess_or_choices
from trainkit.readers.examples import read_rows, table_kind
from trainkit.readers.lines import read_lines
from trainkit.storage import check_not_current, read_json, replacing_folder, write_json, writing

if TYPE_CHECKING:
    from trainkit.generation.pair_scores import PairScorer

logger = logging.getLogger(__name__)

_REPORT_FILE, _RECIPE_FILE = "report.json", "recipe.yaml"
_USUAL_LEAST_GAIN = 0.25


def filter(
    recipe: RecipeSource,
    output: str | PathLike[str],
    overrides: Overrides = (),
    *,
    test: Sequence[str | PathLike[str]] = (),
    model: str | PathLike[str] | None = None,
    min_gain: float | None = None,
    src_lang: Sequence[str] = (),
    tgt_lang: Sequence[str] = (),
    skip: Sequence[str] = (),
    device: str = "auto",
    force: bool = False,
) -> dict[str, Any]:
    """Drops empty, leaked, repeated, foreign and misaligned examples, and returns the report.

    A leak shares a side with a validation set or a `test` file. `src_lang` and `tgt_lang` are the languages
    that may stay, by default the usual ones of each corpus. With a translation `model`, a pair is misaligned
    if its source helps less than `min_gain` times as much as is usual. `skip` names rules to leave out.
    """
    if any(isinstance(each, str | PathLike) for each in (test, src_lang, tgt_lang, skip)):
        raise UserError("`test`, `src_lang`, `tgt_lang` and `skip` each take a list")
    if unknown := [each for each in skip if each not in RULES]:
        raise UserError(f"--skip: `{unknown[0]}` is not a rule; {guess_or_choices(unknown[0], RULES)}")
    rules = set(RULES) - set(skip) - (set() if model else {"misaligned"})
    needs: dict[str, dict[str, object]] = {
        "leak": {"--test": test},
        "language": {"--src-lang": src_lang, "--tgt-lang": tgt_lang},
        "misaligned": {"--model": model, "--min-gain": min_gain is not None, "--device": device != "auto"},
    }
    for rule in needs.keys() - rules:
        if flag := next((flag for flag, value in needs[rule].items() if value), None):
            raise UserError(
                f"{flag} has no effect {f'with --skip {rule}' if rule in skip else 'without --model'}"
            )
    if not 0 <= (min_gain := _USUAL_LEAST_GAIN if min_gain is None else min_gain) < 1:
        raise UserError("--min-gain is a share of the usual gain: at least 0, and below 1")
    languages: dict[Side, Sequence[str]] = {}
    if "language" in rules:
        identifier()
        languages = {
            "src": checked_codes(src_lang, "--src-lang"),
            "tgt": checked_codes(tgt_lang, "--tgt-lang"),
        }
    loaded, folder = as_recipe(recipe, overrides), Path(output)
    tests = [local_file(fspath(each)) for each in test]
    _check_output(
        folder, loaded, [*tests, *([Path(recipe)] if isinstance(recipe, str | PathLike) else [])], force
    )
    corpora = Corpora.open(loaded)
    training = [_whole(each) for each in corpora.training]
    if not any(each.layout == "pairs" for each in training) and (model or tgt_lang):
        raise UserError(f"{'--model' if model else '--tgt-lang'} is for pairs, and the recipe has none")
    check_not_current(folder)
    validation = [each for each in corpora.validation if is_validation(each.name)]
    held_out = held_out_fingerprints(validation, _test_lines(tests)) if "leak" in rules else set()
    cleaner = Cleaner(rules, held_out, languages, _scorers(model, device), min_gain)
    with writing(folder), replacing_folder(folder) as draft:
        report = {"output": str(folder), "corpora": cleaner.write(training, draft)}
        write_json(draft / _REPORT_FILE, report)
        _write_recipe(loaded, report["corpora"], draft / _RECIPE_FILE, folder.absolute() / "run")
    return report


def _whole(corpus: Corpus) -> Corpus:
    """With what `valid_fraction` holds out, which the cleaned corpus will hold out in its turn."""
    if corpus.layout not in ("pairs", "lines") or corpus.reading != "supervised" or corpus.fasta_files:
        what = "FASTA records" if corpus.fasta_files else corpus.layout
        raise UserError(f"corpus {corpus.name} holds {what}, and only plain pairs and lines can be filtered")
    whole = copy(corpus)
    whole.config = corpus.config.model_copy(update={"valid_fraction": 0.0})
    return whole


def _test_lines(paths: Sequence[Path]) -> Iterator[str]:
    """Of a table, each cell that is a text."""
    for path in paths:
        if not path.is_file():
            raise UserError(f"no such file: {path}")
        if not table_kind(path):
            yield from read_lines(path)
            continue
        for _, row in read_rows(path):
            if isinstance(row, UserError):
                raise row
            yield from _texts_in(row)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _texts_in(each)


def _scorers(model: str | PathLike[str] | None, device: str) -> "Callable[[Corpus], PairScorer | None]":
    if model is None:
        return lambda _: None
    stored = open_model(model)
    description = stored.description
    if not description.codec.translates:
        raise UserError(f"--model must be a translation model, and {fspath(model)} is none")
    from trainkit.generation.pair_scores import PairScorer

    loaded = load_model(stored, device)

    def scorer_for(corpus: Corpus) -> PairScorer:
        keys = {
            *description.codec.affix_choices,
            *(("src_lang", "tgt_lang") if description.codec.languages else ()),
        }
        config = decoding_config(description, corpus.config.model_dump(include=keys, exclude_none=True))
        description.codec.check_affixes(config)
        return PairScorer(loaded, description, config)

    return scorer_for


def _check_output(folder: Path, recipe: Recipe, others: Sequence[Path], force: bool) -> None:
    inputs = [
        *others,
        *(Path(each) for corpus in recipe.data.values() for paths in corpus.paths.values() for each in paths),
    ]
    if any(each.resolve().is_relative_to(folder.resolve()) for each in inputs):
        raise UserError(f"{folder} holds an input; choose another --output")
    if folder.is_file():
        raise UserError(f"{folder} is a file; --output takes a folder")
    if not folder.exists() or not (found := {each.name for each in folder.iterdir()}):
        return
    if not force:
        raise UserError(f"{folder} already exists; pass --force to replace it")
    try:
        written = {
            name
            for each in read_json(folder / _REPORT_FILE)["corpora"].values()
            for name in each["files"].values()
        }
    except (UserError, LookupError, TypeError, AttributeError):
        raise UserError(f"{folder} is not an earlier output, so even --force leaves it alone") from None
    if foreign := sorted(found - written - {_REPORT_FILE, _RECIPE_FILE, DROPPED_FILE}):
        raise UserError(
            f"{folder} holds {foreign[0]}, so even --force leaves it alone; choose another --output"
        )


def _write_recipe(recipe: Recipe, corpora: Any, path: Path, run: Path) -> None:
    """The same recipe on the cleaned files, and with a run folder of its own, so that it resumes nothing."""
    values = recipe.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    for name, report in corpora.items():
        others = {key: each for key, each in values["data"][name].items() if not key.startswith("path")}
        others = {key: each for key, each in others.items() if key not in ("fields", "on_bad_row")}
        values["data"][name] = {f"path_{kind}": each for kind, each in report["files"].items()} | others
    values.setdefault("training", {})["model_path"] = str(run)
    path.write_text(yaml.safe_dump(values, sort_keys=False, allow_unicode=True), encoding="utf-8")
