"""Where a corpus's files are: on this machine, or on the Hub at a commit that the run records."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainkit.config.loading.paths import files_named, hub_hint, is_on_hub
from trainkit.config.recipe import Recipe
from trainkit.config.sections.data import PATH_KEYS, CorpusConfig
from trainkit.errors import UserError
from trainkit.hub.datasets import PREFIX, Address, ColumnAddress, fetch_files, is_column_address
from trainkit.runs.folder import RunFolder

_ROLES_OF_KEYS = {"path_src": "src", "path_tgt": "tgt", "path_sco": "score"}

_Commits = dict[tuple[str, str | None], str | None]
"""By data set and revision."""


def local_files(patterns: Iterable[str]) -> list[Path]:
    """The files behind paths and `hf://` addresses, in the list's order. Those on the Hub are downloaded."""
    return [
        path
        for each in patterns
        for path in (fetch_files(Address.parse(each)).files if is_on_hub(each) else files_named([each]))
    ]


def local_file(name: str) -> Path:
    """`name` itself, or the copy of the one file that an `hf://` address names."""
    if not is_on_hub(name):
        if hint := hub_hint(Path(name)):
            raise UserError(f"no such file: {name}; {hint}")
        return Path(name)
    first, *others = local_files([name])
    if others:
        raise UserError(f"{name}: matches {len(others) + 1} files, such as {first.name}; name one of them")
    return first


def with_hub_files(recipe: Recipe) -> Recipe:
    """Downloads the corpora that are on the Hub, and writes the commit into each address.

    A resumed run keeps the commits that it recorded, so a data set that moves on does not change it.
    """
    remote = [name for name, corpus in recipe.data.items() if any(map(is_on_hub, _patterns(corpus.paths)))]
    if not remote:
        return recipe
    data, commits, problems = dict(recipe.data), _recorded_commits(recipe), []
    for name in remote:
        try:
            corpus = _as_table(data[name], commits)
            paths = {
                key: [_pinned(each, commits) for each in patterns] for key, patterns in corpus.paths.items()
            }
            data[name] = corpus.model_copy(update=paths)
        except UserError as error:
            problems.append(f"corpus {name}: {error}")
    if problems:
        raise UserError("\n".join(problems))
    return recipe.model_copy(update={"data": data})


def _patterns(corpus: Mapping[str, Any]) -> list[str]:
    return [pattern for key in PATH_KEYS for pattern in corpus.get(key) or ()]


def _recorded_commits(recipe: Recipe) -> _Commits:
    saved = RunFolder(Path(recipe.training.model_path)).newest_manifest()
    corpora = saved.manifest.recipe["data"].values() if saved else ()
    addresses = (Address.parse(each) for corpus in corpora for each in _patterns(corpus) if is_on_hub(each))
    return {(each.repository, each.revision): each.commit for each in addresses}


def _pinned(pattern: str, commits: _Commits) -> str:
    """The first address of a revision settles its commit, so that two sides cannot be of different ones."""
    if not is_on_hub(pattern):
        return pattern
    written = Address.parse(pattern)
    key = written.repository, written.revision
    pinned = fetch_files(replace(written, commit=written.commit or commits.get(key))).address
    if not written.commit:
        commits[key] = pinned.commit
    return str(pinned)


def _as_table(corpus: CorpusConfig, commits: _Commits) -> CorpusConfig:
    """Rewrites eole's addresses of columns as `path` and `fields`."""
    patterns = _patterns(corpus.paths)
    if not any(map(is_column_address, patterns)):
        return corpus
    if corpus.paths.keys() - _ROLES_OF_KEYS.keys() or len(patterns) > len(corpus.paths):
        Address.parse(next(filter(is_column_address, patterns)))  # Says how an address is written.
    columns = {
        _ROLES_OF_KEYS[key]: ColumnAddress.parse(addresses[0]) for key, addresses in corpus.paths.items()
    }
    source = columns["src"]
    if any((each.repository, each.config) != (source.repository, source.config) for each in columns.values()):
        hint = f"name columns of one data set, or files as {PREFIX}ORG/NAME/FILES"
        raise UserError(f"{' and '.join(patterns)} are not columns of one table; {hint}")
    fields = {role: each.column for role, each in columns.items()}
    if not (files := source.training_files(commits.get((source.repository, None)))):
        listed = ", ".join(f"{role}: {column}" for role, column in fields.items())
        hint = f"write `path: {PREFIX}{source.repository}/FILES` with `fields: {{{listed}}}`"
        fault = "names a column, but the data set's card does not list plain training files for it"
        raise UserError(f"{patterns[0]}: {fault}; {hint}")
    commits[source.repository, None] = files[0].commit
    keys = corpus.model_dump(exclude_unset=True, exclude=set(_ROLES_OF_KEYS))
    return CorpusConfig.model_validate(keys | {"path": list(map(str, files)), "fields": fields})
