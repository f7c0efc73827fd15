"""Holds a recipe against the checkpoint that it resumes: what is refused, and what takes effect."""

import logging
from dataclasses import replace
from typing import Any

from trainkit.config.loading.resolved import differences, is_default, resolved_values
from trainkit.config.recipe import Recipe
from trainkit.config.sections.data import PATH_KEYS
from trainkit.config.sections.runtime import HardwareConfig
from trainkit.config.sections.transforms import acts_outside_training
from trainkit.data.codec.base import TextCodec
from trainkit.data.corpus.corpora import Corpora, Corpus
from trainkit.data.corpus.sources import local_files
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.optim.schedules import LossScale
from trainkit.records import Cursor
from trainkit.runs.folder import MODEL_FOLDER, SavedStep
from trainkit.runs.manifest import MANIFEST_FILE
from trainkit.specs.model import ModelSpec
from trainkit.training.progress import BestScore, Progress

logger = logging.getLogger(__name__)

NEW_RUN = "or choose another training.model_path for a new run"
# No weight belongs to these, and changing them midway is a known way to lengthen a model's context.
_FREE_MODEL_KEYS = ("sliding_window", "rope_config", "norm_eps", "n_positions")
_HARDWARE_KEYS = tuple(f"training.{name}" for name in HardwareConfig.model_fields)
_RECORDED_IF_SET = ("model.encoder.", "model.decoder.", "model.embeddings.", "inference.")
_TOKEN_KEY_PARTS = ("vocab", "_token", "min_frequency", "subword_model", "transforms", "_prefix", "_suffix")


def fingerprints(
    recipe: Recipe, corpora: Corpora, stream_fingerprint: str, accum_count: list[int] | None
) -> dict[str, Any]:
    """What each part of `Progress` rests on. While a fingerprint holds, its part stays valid."""
    training = recipe.training
    return {
        "corpora": {corpus.name: corpus.fingerprint for corpus in corpora.training},
        "lines": {corpus.name: len(corpus) for corpus in corpora.training},
        "stream": stream_fingerprint,
        "run_length": [training.passes, training.step_sizes, training.accum_steps],
        "accum_count": accum_count,
        "ranking": corpora.primary_valid and _judging(recipe, corpora.primary_valid),
    }


def _judging(recipe: Recipe, primary_valid: Corpus) -> list[Any]:
    """All that a validation score depends on, besides the weights."""
    text = [primary_valid.fingerprint, primary_valid.config.valid_fraction, primary_valid.is_running_text]
    # Manifests hold True for sentencepiece and False for words, and those must go on matching.
    splitting = (
        "characters"
        if "characters" in primary_valid.transforms
        else "sentencepiece" in primary_valid.transforms
    )
    decodes = recipe.criterion in recipe.metrics
    decoding = recipe.inference.fingerprint() if decodes else None
    # Only where they are set, for the same reason.
    masks = recipe.training.masks_prompts if recipe.reads_prompts else None
    framing = [
        each
        for each in (
            recipe.chat_template,
            recipe.chat_template_kwargs or None,
            masks,
            primary_valid.config.src_lang,
            primary_valid.config.tgt_lang,
        )
        if each is not None
    ]
    settings = recipe.transforms_configs.settings(
        list(filter(acts_outside_training, primary_valid.transforms)), primary_valid.config
    )
    return [recipe.criterion, *text, splitting, recipe.context_length, decoding, *framing, *settings]


def check_same_model(recipe: Recipe, saved: SavedStep) -> None:
    before = ModelDescription.read(saved.path / MODEL_FOLDER).architecture
    changed = {
        key.split(".")[-1]
        for key, _, _ in differences(fixed_shape(before), fixed_shape(recipe.model.resolved()))
    }
    if changed:
        changed |= {"architecture"}
        keys = [
            text
            for key, text in _changes(recipe, saved)
            if key.startswith("model.") and key.split(".")[-1] in changed
        ]
        raise UserError(
            f"the model does not fit the weights in {saved.path}:{_listed(keys)}\nUndo that, {NEW_RUN}"
        )


def fixed_shape(architecture: ModelSpec) -> dict[str, Any]:
    """The keys that cannot change under trained weights."""
    values = architecture.model_dump(exclude={"n_positions"})
    for name in ("encoder", "decoder"):
        if stack := getattr(architecture, name):
            # Spelling out a size that was implied before is no change.
            values[name] = stack.model_dump(exclude=set(_FREE_MODEL_KEYS))
            values[name]["heads_kv"], values[name]["head_dim"] = stack.key_heads, stack.head_width
    if architecture.position_encoding_type == "Learned":
        values["n_positions"] = architecture.n_positions
    return values


def check_same_tokenizer(recipe: Recipe, codec: TextCodec, saved: SavedStep) -> None:
    if codec.fingerprint != ModelDescription.read(saved.path / MODEL_FOLDER).codec.fingerprint:
        keys = [
            text for key, text in _changes(recipe, saved) if any(part in key for part in _TOKEN_KEY_PARTS)
        ]
        cause = _listed(keys or ["a file behind src_vocab, tgt_vocab or a subword model was changed"])
        raise UserError(
            f"the vocabulary does not fit the weights in {saved.path}:{cause}\nUndo that, {NEW_RUN}"
        )


def check_same_data(recipe: Recipe, corpora: Corpora, saved: SavedStep) -> None:
    """Other text under the same paths is more likely an accident than a wish."""
    for corpus in corpora.training:
        before = saved.manifest.fingerprints["corpora"].get(corpus.name, corpus.fingerprint)
        if before == corpus.fingerprint:
            continue
        # Such a run read fewer of a table's keys, so the same file may give other examples now.
        if saved.manifest.defaults == 1 and corpus.config.path and _is_older(corpus, saved):
            continue
        recorded = saved.manifest.recipe["data"][corpus.name]
        paths = {key: recorded[key] for key in PATH_KEYS if recorded.get(key)}
        if corpus.config.paths == paths and corpus.config.fields == recorded.get("fields", {}):
            hint = "put the text back, or give the corpus a new name to read it from its start"
            raise UserError(
                f"corpus {corpus.name}: {corpus.describe_files()} changed since {saved.path}; {hint}"
            )


def _is_older(corpus: Corpus, saved: SavedStep) -> bool:
    saved_at = (saved.path / MANIFEST_FILE).stat().st_mtime
    return all(each.stat().st_mtime < saved_at for each in local_files(corpus.config.path or []))


def report_changes(recipe: Recipe, saved: SavedStep) -> None:
    for key, text in _changes(recipe, saved):
        # Other hardware is no cause for alarm: it changes no update.
        is_hardware = key.startswith(_HARDWARE_KEYS) and "compression" not in key
        level = logging.INFO if is_hardware else logging.WARNING
        logger.log(level, "Changed since step %d: %s", saved.manifest.step, text)


def starting_progress(recipe: Recipe, saved: SavedStep | None, now: dict[str, Any]) -> Progress:
    """The saved progress, less the parts whose fingerprints differ from `now`."""
    progress = Progress.from_json(saved.manifest.progress) if saved else Progress()
    scale = (progress.loss_scale or LossScale()) if recipe.training.compute_dtype == "fp16" else None
    progress = replace(progress, loss_scale=scale)
    if saved is None:
        return progress
    before = saved.manifest.fingerprints
    if before["stream"] != now["stream"]:
        cursor = _reopened(progress.cursor, recipe, saved, now)
        progress = replace(progress, cursor=cursor, data_ends_at=None)
    if before["run_length"] != now["run_length"]:
        progress = replace(progress, data_ends_at=None)
    if before["ranking"] != now["ranking"] and progress.ranking != BestScore():
        logger.warning(
            "Validation scores can't be compared with the earlier ones, so the best is sought anew"
        )
        # The old best keeps its place, and so its checkpoint, until a validation names another.
        progress = replace(progress, ranking=BestScore(progress.ranking.best_step))
    return progress


def inherited_progress(recipe: Recipe, state: SavedStep, now: dict[str, Any]) -> Progress:
    """The step and data position of `train_from`'s run, less what it had yet to report or rank."""
    manifest = replace(
        state.manifest,
        progress=state.manifest.progress | {"ranking": {}, "window": {}, "owes_validation": False},
    )
    return starting_progress(recipe, SavedStep(state.path, manifest), now)


def _reopened(cursor: Cursor, recipe: Recipe, saved: SavedStep, now: dict[str, Any]) -> Cursor:
    """The open bucket's batches are other ones now, so it is cut anew: that repeats some, but skips none."""
    if cursor.offset:
        logger.warning("The batches changed, so the data goes on from the start of the open bucket")
    before, lines, read = saved.manifest.fingerprints["corpora"], now["lines"], dict(cursor.read)
    new = [name for name, fingerprint in now["corpora"].items() if before.get(name) != fingerprint]
    known = [name for name in lines if name not in new]
    if recipe.seed != saved.manifest.recipe["seed"]:
        logger.warning("The new seed shuffles the data anew, so the open epoch starts again")
        read |= {name: read.get(name, 0) // lines[name] * lines[name] for name in known}
    # Were a new corpus to make up for the epochs that it missed, it would be trained on alone meanwhile.
    open_epoch = min((read.get(name, 0) // lines[name] for name in known), default=0)
    missed = min(open_epoch, (recipe.training.passes or 1) - 1)
    for name in new:
        if name in before or missed:
            joining = f", and joins the others in epoch {missed + 1}" if missed else ""
            logger.warning("Corpus %s has new text, so it is read from its start%s", name, joining)
            read[name] = missed * lines[name]
    return replace(cursor, offset=0, read=read)


def _changes(recipe: Recipe, saved: SavedStep) -> list[tuple[str, str]]:
    """Each changed key, with a line that describes the change."""
    changed = differences(saved.manifest.recipe, resolved_values(recipe))
    return [
        (key, f"{key}: {_shown(old)} -> {_shown(new)}")
        for key, old, new in changed
        # Runs from before a key existed lack it.
        if key.startswith(_RECORDED_IF_SET)
        or not (None in (old, new) and is_default(recipe, key, new if old is None else old))
    ]


def _shown(value: Any) -> str:
    is_long = isinstance(value, dict) or "\n" in str(value)
    return "unset" if value is None else "set" if is_long else str(value)


def _listed(lines: list[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)
