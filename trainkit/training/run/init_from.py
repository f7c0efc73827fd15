"""`InitFrom`: the model that a run starts from, and the description of the one that it trains."""

import logging
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from trainkit.comm import DistContext
from trainkit.config.checks.backend import model_conflicts
from trainkit.config.checks.model import frozen_modules
from trainkit.config.loading.resolved import differences
from trainkit.config.recipe import Recipe
from trainkit.config.sections.adapters import QUANTIZING_KEYS, AdapterSpec
from trainkit.config.sections.inference import InferenceConfig
from trainkit.data.codec.base import TextCodec
from trainkit.data.codec.hf import HFCodec
from trainkit.data.codec.loading import for_prediction, load_codec, separate_prompts
from trainkit.data.corpus.corpora import Corpora
from trainkit.data.encoding import check_tokenizer_coverage
from trainkit.errors import UserError
from trainkit.formats.description import Adapter, DataSettings, ModelDescription
from trainkit.formats.opening import StoredModel, open_model, open_native_model, with_base
from trainkit.readers.columns import PREFERENCE_ROLES
from trainkit.readers.sentences import sentence_spans
from trainkit.runs.folder import MODEL_FOLDER, STATE_FOLDER, SavedStep, check_integrity
from trainkit.runs.manifest import Manifest
from trainkit.specs.backend import Probed, TransformersSpec
from trainkit.specs.modules import GENERATOR, short_names
from trainkit.training.run.inheritance import InheritedSettings, inherited_settings
from trainkit.training.run.resume import NEW_RUN, fixed_shape

logger = logging.getLogger(__name__)

# A corpus of sentences has a few lines with two.
_SAMPLED_SOURCES, _PARAGRAPH_SHARE = 256, 0.25

_ADAPTATION_KEYS = {
    "low_ranks": "lora_layers, lora_embedding, lora_rank, lora_alpha or freezing",
    "rank_stabilized": "lora_rank_stabilized",
    "use_dora": "use_dora",
    "trained": "modules_to_save",
    "rows": "added_tokens",
    "quantized": "quant_layers",
    "quant_type": "quant_type",
    "double_quantize": "double_quantize",
    "w_bit": "w_bit",
    "group_size": "group_size",
}


@dataclass(frozen=True)
class InitFrom:
    """Where a run's weights come from. It is empty for a run without `train_from`.

    parent: the run's checkpoint if it resumes, and otherwise `train_from`.
    state: the checkpoint of `train_from`, if a new run keeps any of its training state.
    markers: the chat tokens whose embeddings a new adapter trains, because its base never did.
    """

    parent: StoredModel | None = None
    inherited: InheritedSettings | None = None
    state: SavedStep | None = None
    resumes: bool = False
    markers: tuple[int, ...] = ()

    @classmethod
    def of(cls, recipe: Recipe, saved: SavedStep | None) -> "InitFrom":
        training = recipe.training
        if not training.train_from:
            return cls()
        if saved:
            return cls(_resumed(training.train_from, saved), saved.manifest.inherited, None, True)
        parent = open_model(training.train_from, backend=training.backend)
        if not recipe.objective.needs.has_score:
            parent.generative("learn to write")
        keeps = parent.has_training_state and training.reset_optim != "all"
        state = _training_state(parent, recipe.seed) if keeps else None
        return cls(parent, inherited_settings(parent, adapts=training.adapts), state)

    def probed(self, recipe: Recipe, world: DistContext) -> "InitFrom":
        """Checks a model on the `transformers` back end. All ranks take the leader's findings."""
        if not (self.parent and world.control.from_leader(self.parent.needs_probe)):
            return self
        from trainkit.kernels.device import training_device

        device, before = training_device(recipe.training, world.local_rank), _probed(self.parent)
        found = _probed(self.parent.probed(device)) if world.is_leader else None
        probed = Probed(**world.control.from_leader(found and found.model_dump()))
        if before and self.resumes:
            versions = before.version, probed.version
            logger.warning("The run began under transformers %s, and %s may compute differently", *versions)
        return replace(self, parent=self.parent.with_probed(probed))

    @property
    def is_local(self) -> bool:
        """Whether there is a parent whose weights need no download."""
        return self.parent is not None and Path(self.parent.name).is_dir()

    def check_state_integrity(self, recipe: Recipe) -> None:
        """Verifies the training state that a new run would restore."""
        if self.state and self.parent and not (self.parent.eole or recipe.training.update_vocab):
            hint = "set training.reset_optim: all to take its model alone, "
            check_integrity(self.state.path, STATE_FOLDER, hint)

    def codec(self, recipe: Recipe) -> TextCodec:
        is_inherited = self.resumes or not recipe.training.update_vocab
        return load_codec(recipe, self.parent.description.codec if self.parent and is_inherited else None)

    def adapt_corpora(
        self, recipe: Recipe, corpora: Corpora, codec: TextCodec, saved: SavedStep | None
    ) -> None:
        """Fits the corpora to the codec, and refuses those that a new run's model could not read."""
        if not (saved and saved.manifest.defaults == 1):
            separate_prompts(corpora, codec)
        if saved:
            return
        if self.parent and not (recipe.builds_tokenizer or recipe.training.allow_unknown_characters):
            step = self.parent.step_folder
            known = Manifest.read(step).fingerprints["corpora"].values() if step else ()
            check_tokenizer_coverage(
                [each for each in corpora.training if each.fingerprint not in known], codec
            )

    def untrained_markers(self, recipe: Recipe, codec: TextCodec, corpora: Corpora) -> list[int]:
        """Chat tokens whose embeddings the base never trained. Frozen, they keep a model from stopping."""
        parent, is_chat = self.parent, codec.chat and _has_chat_data(corpora)
        is_new_adapter = parent and not parent.description.adapter and recipe.training.has_lora
        if not (parent and is_new_adapter and is_chat and isinstance(codec, HFCodec)):
            return []
        from trainkit.training.embeddings import untrained_markers

        if markers := untrained_markers(parent, codec):
            names = " ".join(codec.output_vocabulary.tokens_of(markers))
            logger.info(
                "The base has never been trained on %s, so the adapter trains their embeddings too", names
            )
        return markers

    def describe(self, recipe: Recipe, codec: TextCodec, corpora: Corpora) -> ModelDescription:
        """The model to train, which must fit the parent. A new adapter's base has no fingerprint yet."""
        training, parent = recipe.training, self.parent
        tables = [corpus.config for corpus in corpora.training if corpus.config.path]
        named = tables[0].fields.items() if tables else None
        fields = (
            None
            if named is None
            else {str(role): each for role, each in named if role not in PREFERENCE_ROLES}
        )
        is_native = not parent or parent.backend == "native"
        theirs = parent and (parent.description if training.adapts else parent.description.folded)
        architecture = theirs.architecture if theirs and not is_native else recipe.model.resolved()
        description = ModelDescription(
            architecture.model_copy(update={"add_score": recipe.objective.needs.has_score}),
            for_prediction(codec, recipe, [*corpora.validation, *corpora.training]),
            recipe.context_length,
            self._inference(recipe, codec, corpora),
            knows_running_text=any(corpus.is_running_text for corpus in corpora.training),
            dropout={"dropout": training.dropout[-1], "attention_dropout": training.attention_dropout[-1]},
            reading=DataSettings(fields, training.masks_prompts),
            lineage=parent.description.lineage if parent else None,
        )
        description.check_decoding(description.inference)
        is_default = not description.inference.given("split_sentences")
        if is_default and description.splits_sentences(description.inference) and _has_paragraphs(corpora):
            whole = description.inference.model_copy(update={"split_sentences": False})
            description = replace(description, inference=whole)
        if parent is None:
            return description
        check_fits_backend(recipe, description)
        adapter, quantization = self._adapter(parent, recipe, description), parent.description.quantization
        if quantization and adapter and quantization.rounds_inputs:
            hint = "train the adapter on the original model, and quantize the result"
            raise UserError(f"train_from quantizes its activations, which have no gradient then; {hint}")
        if quantization and not adapter:
            logger.warning(
                "train_from is quantized; with no lora_layers it is dequantized and fully fine-tuned"
            )
        description = replace(description, adapter=adapter, quantization=quantization if adapter else None)
        if not self.resumes:
            _check_same_shape(parent, description)
        if self.state and not training.update_vocab:
            _check_state_fits(self.state, parent.description, description)
        return description

    def _inference(self, recipe: Recipe, codec: TextCodec, corpora: Corpora) -> InferenceConfig:
        """Decoding defaults: the recipe's keys, over what its data implies, over `train_from`'s."""
        choices, first = recipe.inference.model_dump(exclude_unset=True), corpora.training[0].config
        implied: dict[str, Any] = {}
        if codec.chat:
            implied["chat"] = _has_chat_data(corpora)
        if codec.languages:
            implied |= {"src_lang": first.src_lang, "tgt_lang": first.tgt_lang}
        inherited = InferenceConfig.model_construct(**(self.inherited or {}).get("inference", {}))
        kept = {key: value for key, value in inherited.defaults_under(choices).items() if key != "chat"}
        return InferenceConfig.model_construct(**kept | implied | choices)

    def _adapter(self, parent: StoredModel, recipe: Recipe, description: ModelDescription) -> Adapter | None:
        training, codec, before = recipe.training, description.codec, parent.description.adapter
        if self.resumes and training.adapts != (before is not None):
            had = "trains an adapter" if before else "trains the whole model"
            raise UserError(
                f"the run in {parent.name} {had}; put lora_layers and quant_layers back, {NEW_RUN}"
            )
        if not training.adapts:
            return None
        added = codec.added_ids(recipe.added_tokens) if isinstance(codec, HFCodec) else []
        earlier = [each for ids in before.adaptation.rows.values() for each in ids] if before else []
        if isinstance(codec, HFCodec) and isinstance(inherited := parent.description.codec, HFCodec):
            added += codec.tokenizer.added_ids - inherited.tokenizer.added_ids  # A named template's markers.
        frozen = frozen_modules(recipe.model, training)
        adaptation = training.adaptation(
            description.architecture, sorted({*added, *earlier, *self.markers}), frozen
        )
        if recipe.objective.needs.has_score and not description.architecture.share_decoder_embeddings:
            rows = {path: ids for path, ids in adaptation.rows.items() if path != GENERATOR}
            adaptation = adaptation.model_copy(update={"rows": rows})
        if not recipe.objective.needs.has_dropout:
            adaptation = adaptation.model_copy(update={"dropout": 0.0})
        if recipe.objective.needs.has_score and _adapts_the_head(adaptation, description):
            raise UserError(
                "a reward model does not use the output layer; take it out of the adapter's layers"
            )
        if adaptation.quantized and parent.description.quantization:
            logger.warning("train_from is quantized already, so its frozen layers stay as they are stored")
            adaptation = AdapterSpec(**adaptation.model_dump(exclude=set(QUANTIZING_KEYS)))
        if before is None:
            return Adapter(adaptation, parent.name, None)
        self._check_same_adapter(parent, before.adaptation, adaptation)
        return replace(before, adaptation=adaptation)

    def _check_same_adapter(self, parent: StoredModel, before: AdapterSpec, now: AdapterSpec) -> None:
        """A new run may go on with an adapter over a base that is quantized otherwise."""
        fixed = [name for name in _ADAPTATION_KEYS if self.resumes or name not in QUANTIZING_KEYS]
        if changed := [
            _ADAPTATION_KEYS[name] for name in fixed if getattr(before, name) != getattr(now, name)
        ]:
            sizes = ", ".join(
                dict.fromkeys(
                    f"rank {each.rank} and alpha {each.alpha:g}" for each in before.low_ranks.values()
                )
            )
            has = f", which has {sizes} on {', '.join(short_names(before.low_ranks))}" if sizes else ""
            fault = f"the recipe's {'; '.join(changed)} does not fit the adapter in {parent.name}{has}"
            merge = "or, for a new adapter on top of it, start from its `trainkit export --format hf`"
            raise UserError(f"{fault}. Make them agree, {NEW_RUN if self.resumes else merge}")


def check_fits_backend(recipe: Recipe, description: ModelDescription) -> None:
    architecture = description.architecture
    if isinstance(architecture, TransformersSpec) and (found := list(model_conflicts(recipe, architecture))):
        raise UserError("\n".join(map(str, found)))


def _adapts_the_head(adaptation: AdapterSpec, description: ModelDescription) -> bool:
    """Whether the adapter has a weight that the output layer alone reads."""
    is_own = not description.architecture.share_decoder_embeddings
    return GENERATOR in adaptation.low_ranks or (is_own and GENERATOR in adaptation.trained)


def _probed(model: StoredModel) -> Probed | None:
    architecture = model.description.architecture
    return architecture.probed if isinstance(architecture, TransformersSpec) else None


def _check_state_fits(state: SavedStep, parent: ModelDescription, description: ModelDescription) -> None:
    before, now = (
        (each.adapter is None, each.codec.sizes, each.architecture.add_estimator, each.architecture.add_score)
        for each in (parent, description)
    )
    if before != now:
        fault = f"the training state in {state.path} does not match the weights that this recipe trains"
        raise UserError(f"{fault}; set training.reset_optim: all")


def _has_chat_data(corpora: Corpora) -> bool:
    return any(corpus.layout in ("prompts", "conversations") for corpus in corpora.training)


def _has_paragraphs(corpora: Corpora) -> bool:
    """Whether many of a corpus's first sources have several sentences."""
    for corpus in corpora.training:
        records = (each for span in corpus.in_order("train") for each in span.records() if not each.fault)
        sources = [each.texts.get("src", "") for each in islice(records, _SAMPLED_SOURCES)]
        if sum(len(list(sentence_spans(each))) > 1 for each in sources) > _PARAGRAPH_SHARE * len(sources):
            return True
    return False


def _training_state(parent: StoredModel, seed: int) -> SavedStep:
    if folder := parent.step_folder:
        return SavedStep(folder, Manifest.read(folder))
    from trainkit.formats.eole.weights import read_optimizer_state

    assert parent.eole
    # eole saves no data position, so its run is at the start of the data.
    step = read_optimizer_state(parent.eole).step
    fingerprints: dict[str, Any] = {"corpora": {}, "stream": None, "run_length": None, "ranking": None}
    return SavedStep(parent.folder, Manifest(step, {"seed": seed}, fingerprints, {"step": step}, {}))


def _resumed(train_from: str, saved: SavedStep) -> StoredModel:
    model = open_native_model(saved.path / MODEL_FOLDER, str(saved.path))
    if model.description.adapter is None or train_from == saved.manifest.recipe["training"].get("train_from"):
        return model
    moved = open_model(train_from, backend=model.backend)
    return with_base(model, moved.description.adapter.base if moved.description.adapter else moved.name)


def _check_same_shape(parent: StoredModel, description: ModelDescription) -> None:
    before = (parent.description if description.adapter else parent.description.folded).architecture
    old_shape, new_shape = (fixed_shape(each.without_heads) for each in (before, description.architecture))
    changes = differences(old_shape, new_shape)
    if lines := [
        f"\n  model.{key}: {old} -> {new}" for key, old, new in changes if not isinstance(old or new, dict)
    ]:
        raise UserError(
            f"the model does not fit the weights of {parent.name}:{''.join(lines)}\nLeave those keys out"
        )
    if (before.encoder is None) != (description.architecture.encoder is None):
        raise UserError(f"model.architecture does not fit the weights of {parent.name}; leave it out")
