"""Compares a recipe with the checkpoint that it resumes: what is refused, and what is reset."""

import logging
from dataclasses import replace
from typing import Any

from trainkit.config.loading.resolved import differences, is_default, resolved_values
from trainkit.config.recipe import Recipe
from trainkit.config.sections.data import PATH_KEYS
from trainkit.config.sections.objective import ObjectiveConfig
from trainkit.config.sections.runtime import HardwareConfig
from trainkit.config.sections.tokenizers import SentencePieceConfig
from trainkit.data.codec.base import TextCodec
from trainkit.data.corpus.corpora import Corpora, Corpus
from trainkit.data.corpus.sources import local_files
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.records import Cursor
from trainkit.runs.folder import MODEL_FOLDER, SavedStep
from trainkit.runs.manifest import MANIFEST_FILE
from trainkit.specs.backend import TransformersSpec
from trainkit.specs.model import ModelSpec
from trainkit.training.progress import BestScore, Progress, Window
from trainkit.training.run.fingerprints import objective_fingerprint
from trainkit.training.run.fingerprints_v1 import fingerprints_v1

logger = logging.getLogger(__name__)

NEW_RUN = "or choose another training.model_path for a new run"
# No weight belongs to these, and changing them midway is a known way to lengthen a model's context.
_FREE_MODEL_KEYS = ("sliding_window", "rope_config", "norm_eps", "n_positions")
_HARDWARE_KEYS = tuple(f"training.{name}" for name in HardwareConfig.model_fields)
_RECORDED_IF_SET = ("model.encoder.", "model.decoder.", "model.embeddings.", "inference.")
_TOKEN_KEY_PARTS = ("vocab", "_token", "min_frequency", "subword_model", "transforms", "_prefix", "_suffix")
# Where one of these changes the vocabulary, the resume is refused. Otherwise it does nothing.
_VOCABULARY_KEYS = {
    *(f"{side}_{key}" for side in ("src", "tgt") for key in ("vocab_size", "words_min_frequency")),
    *(f"transforms_configs.sentencepiece.{key}" for key in SentencePieceConfig.TRAINING_KEYS),
    "vocab_size_multiple",
}
_INIT_KEYS = {
    f"training.{key}" for key in ("param_init", "param_init_method", "pre_word_vecs_enc", "pre_word_vecs_dec")
}


def check_same_objective(recipe: Recipe, saved: SavedStep) -> None:
    """An objective's options may change, but not what it has stored or how it reads the data."""
    before, now = saved.manifest.fingerprints.get("objective", {}), objective_fingerprint(recipe)
    # A run may take up a reference midway, but not lose the one that it began with.
    is_taken_up = "reference" not in before and now.get("reference") == "weights"
    if before != {key: value for key, value in now.items() if key != "reference" or not is_taken_up}:
        keys = [text for key, text in _changes(recipe, saved) if key.startswith("objective")]
        raise UserError(
            f"the objective does not fit the run in {saved.path}:{_listed(keys)}\nUndo that, {NEW_RUN}"
        )


def check_same_model(recipe: Recipe, saved: SavedStep) -> None:
    before = ModelDescription.read(saved.path / MODEL_FOLDER).architecture
    if isinstance(before, TransformersSpec):  # No key of a recipe changes its shape.
        return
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
    """The model's keys that cannot change under trained weights."""
    values = architecture.model_dump(exclude={"n_positions", "add_score"})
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
    """Refuses other text under the same paths, which is most likely an accident."""
    for corpus in corpora.training:
        before = saved.manifest.fingerprints["corpora"].get(corpus.name, corpus.fingerprint)
        if before == corpus.fingerprint:
            continue
        # Such a run read fewer of a table's keys, so the same file may give other examples now.
        if saved.manifest.defaults == 1 and corpus.config.path and _predates(corpus, saved):
            continue
        recorded = saved.manifest.recipe["data"][corpus.name]
        paths = {key: recorded[key] for key in PATH_KEYS if recorded.get(key)}
        if corpus.config.paths == paths and corpus.config.fields == recorded.get("fields", {}):
            hint = "put the text back, or give the corpus a new name to read it from its start"
            raise UserError(
                f"corpus {corpus.name}: {corpus.describe_files()} changed since {saved.path}; {hint}"
            )


def _predates(corpus: Corpus, saved: SavedStep) -> bool:
    saved_at = (saved.path / MANIFEST_FILE).stat().st_mtime
    return all(each.stat().st_mtime < saved_at for each in local_files(corpus.config.path or []))


def report_changes(recipe: Recipe, saved: SavedStep) -> None:
    """Logs each key that differs from the checkpoint's recipe."""
    for key, text in _changes(recipe, saved):
        if key in _VOCABULARY_KEYS:
            text += (
                ", which has no effect: a run keeps its vocabulary. A new training.model_path gets a new one"
            )
        elif key in _INIT_KEYS:
            text += ", which has no effect: the weights come from the checkpoint"
        # Other hardware is no cause for alarm: it changes no update.
        is_hardware = key.startswith(_HARDWARE_KEYS) and "compression" not in key
        level = logging.INFO if is_hardware else logging.WARNING
        logger.log(level, "Changed since step %d: %s", saved.manifest.step, text)


def outdated_parts(
    saved: SavedStep, now: dict[str, Any], recipe: Recipe, corpora: Corpora, codec: TextCodec
) -> set[str]:
    """The fingerprints of `saved` that no longer hold. One that is no dict is positional, from version 1."""
    stored = {part: saved.manifest.fingerprints[part] for part in ("stream", "run_length", "ranking")}
    return {
        part
        for part, before in stored.items()
        if before
        != (fingerprints_v1(recipe, corpora, codec) if isinstance(before, str | list) else now)[part]
    }


def resumed_progress(
    recipe: Recipe, saved: SavedStep, now: dict[str, Any], outdated: set[str], *, is_new_run: bool
) -> Progress:
    """The saved progress, with its `outdated` parts reset.

    A new run takes `train_from`'s step and data position, but not its scores or unreported metrics.
    """
    progress = Progress.from_json(saved.manifest.progress)
    if is_new_run:
        progress = replace(progress, ranking=BestScore(), window=Window(), owes_validation=False)
    if "stream" in outdated:
        progress = replace(progress, cursor=_rewound(progress.cursor, recipe, saved, now))
    if outdated & {"stream", "run_length"}:
        progress = replace(progress, data_ends_at=None, data_lasts_to=0)
    if "ranking" in outdated and progress.ranking != BestScore():
        logger.warning(
            "Validation scores can't be compared with the earlier ones, so the best score is reset"
        )
        progress = replace(progress, ranking=progress.ranking.without_scores())
    return progress


def _rewound(cursor: Cursor, recipe: Recipe, saved: SavedStep, now: dict[str, Any]) -> Cursor:
    """Goes back to the start of the open bucket, whose batches have changed, so as to skip none."""
    if cursor.offset:
        logger.warning("The batches changed, so the data resumes from the start of the current bucket")
    before, lines, read = saved.manifest.fingerprints["corpora"], now["lines"], dict(cursor.read)
    new = [name for name, fingerprint in now["corpora"].items() if before.get(name) != fingerprint]
    known = [name for name in lines if name not in new]
    if recipe.seed != saved.manifest.recipe["seed"]:
        logger.warning("The new seed reshuffles the data, so the current epoch starts again")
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
    values = resolved_values(recipe)
    changed = differences({"objective": ObjectiveConfig().model_dump()} | saved.manifest.recipe, values)
    return [
        (key, f"{key}: {_shown(old)} -> {_shown(new)}")
        for key, old, new in changed
        # Runs from before a key existed lack it.
        if key.startswith(_RECORDED_IF_SET)
        or not (None in (old, new) and is_default(recipe, key, new if old is None else old))
        # Older runs spelt out how their tokenizer was trained, and they keep that tokenizer.
        if not (new is None and key.rpartition(".")[2] in SentencePieceConfig.TRAINING_KEYS)
    ]


def _shown(value: Any) -> str:
    is_long = isinstance(value, dict) or "\n" in str(value)
    return "unset" if value is None else "set" if is_long else str(value)


def _listed(lines: list[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)
