"""Writes a plan's model, in the layout of its inputs. Its config comes last, so a torn folder never opens."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkit.config.merge_file import MERGE_FILE, split_adapter
from trainkit.data.codec import TextCodec
from trainkit.data.published_codec import HFCodec
from trainkit.errors import UserError
from trainkit.formats.description import CONFIG_FILE, ModelDescription
from trainkit.formats.published_weights import write_shards
from trainkit.formats.weights import WEIGHTS_FILE, meta_model
from trainkit.formats.weights_file import write_streamed
from trainkit.merging import side_files
from trainkit.merging.engine import merged_tensors
from trainkit.merging.plan import Plan
from trainkit.merging.published_config import layer_origins, merged_config
from trainkit.merging.source import HFFiles
from trainkit.runs.progress_bar import progress_bar
from trainkit.storage import write_json
from trainkit.text.vocabulary import Vocabulary, filler


class Output:
    """Making one checks that the plan's model can be described."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.is_hf = isinstance(plan.first.form, HFFiles)
        self.nbytes = sum(each.nbytes for each in plan.meta_tensors.values())
        self._form: dict[str, Any] | ModelDescription = (
            merged_config(plan) if self.is_hf else _description(plan)
        )

    def write(self, folder: Path, device: torch.device) -> None:
        plan = self.plan
        with (
            progress_bar("Merging", self.nbytes) as advance,
            closing(merged_tensors(plan, device)) as tensors,
        ):
            if self.is_hf:
                write_shards(folder, plan.meta_tensors, _counted(tensors, advance))
            else:
                write_streamed(folder / WEIGHTS_FILE, plan.meta_tensors, _counted(tensors, advance))
        pinned = plan.request.renamed(lambda name: _from(folder, plan.inputs.named[name].name))
        (folder / MERGE_FILE).write_bytes(pinned.text().encode())
        if isinstance(self._form, ModelDescription):
            self._form.write(folder)
            self._amend_tokenizer(folder)
            return
        assert isinstance(plan.vocabulary.donor.form, HFFiles)
        plan.vocabulary.donor.form.write_side_files(folder)
        self._amend_tokenizer(folder)
        side_files.add_end_ids(folder, self._form, _end_ids(plan, "src"))
        write_json(folder / CONFIG_FILE, self._form)

    def _amend_tokenizer(self, folder: Path) -> None:
        plan, vocabulary = self.plan, self.plan.vocabulary
        is_own = isinstance(self._form, ModelDescription) and not isinstance(self._form.codec, HFCodec)
        if vocabulary.added and not is_own:
            specials = {token for each in plan.inputs.named.values() for token in each.language.specials}
            named = plan.request.recipe.tokens.tokens if plan.request.recipe.tokens else ()
            pieces = vocabulary.pieces(plan.inputs.named.values(), named)
            side_files.add_tokens(folder, vocabulary.added, specials, pieces)
        if plan.chat_template and plan.chat_template != vocabulary.donor.language.chat_template:
            side_files.set_template(folder, plan.chat_template)


def _from(folder: Path, name: str) -> str:
    """A merge file's paths start at its own folder, so it need not tell where on the machine that is."""
    parts = split_adapter(name)
    return "+".join(os.path.relpath(each, folder) if Path(each).is_absolute() else each for each in parts)


def _counted(tensors: Iterator[Tensor], advance: Callable[[int], None]) -> Iterator[Tensor]:
    for tensor in tensors:
        advance(tensor.nbytes)
        yield tensor


def _end_ids(plan: Plan, side: str) -> list[int]:
    """A merged model may end its text as any of its parents does."""
    tokens = plan.vocabulary.tokens[side]
    ends = dict.fromkeys(
        token for each in (plan.vocabulary.donor, *plan.merged) for token in each.language.ends
    )
    return [tokens.index(each) for each in ends if each in tokens]


def _description(plan: Plan) -> ModelDescription:
    first, names = plan.first.form, plan.meta_tensors
    assert isinstance(first, ModelDescription)
    stacks, origins = first.architecture.stacks, layer_origins(plan)
    changes: dict[str, Any] = {
        name: each.model_copy(update={"layers": len(origins[f"{name}.layers"])})
        for name, each in stacks.items()
    }
    changes["share_embeddings"] = "decoder.embeddings.weight" not in names
    changes["share_decoder_embeddings"] = "generator.weight" not in names
    architecture = first.architecture.model_copy(update=changes)
    description = replace(first, architecture=architecture, codec=_codec(plan), step=0)
    wanted = {name: each.shape for name, each in meta_model(description).named_parameters()}
    found = {name: each.shape for name, each in names.items()}
    if odd := next((name for name in wanted | found if wanted.get(name) != found.get(name)), None):
        raise UserError(
            f"the merged {odd} would not fit the settings of {plan.first.label}, which the output takes"
        )
    return description


def _codec(plan: Plan) -> TextCodec:
    donor, tokens = plan.vocabulary.donor.form, plan.vocabulary.tokens
    assert isinstance(donor, ModelDescription)
    codec, vocabularies = donor.codec, {}
    for side, own in codec.vocabularies.items():
        named = [filler(index) if each is None else each for index, each in enumerate(tokens[side])]
        vocabularies[side] = Vocabulary(named, None if own.unknown_id is None else own.tokens[own.unknown_id])
    if isinstance(codec, HFCodec):
        stop_ids = tuple(dict.fromkeys([*codec.framing.stop_ids, *_end_ids(plan, codec.output_side)]))
        codec = replace(codec, framing=replace(codec.framing, stop_ids=stop_ids))
    return replace(codec, vocabularies=vocabularies)
