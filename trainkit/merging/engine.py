"""Computes and writes a plan's model. Some tensors are merged while others are read and written."""

import logging
import os
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkit.config.merge import MERGE_FILE, split_adapter
from trainkit.console import progress_bar
from trainkit.data.codec.base import TextCodec
from trainkit.data.codec.hf import HFCodec
from trainkit.errors import UserError
from trainkit.formats.description import CARRIED_FILE, CONFIG_FILE, ModelDescription
from trainkit.formats.hf.carried import copy_processor_files
from trainkit.formats.hf.folder import write_system_prompt
from trainkit.formats.hf.own_settings import add_own_settings
from trainkit.formats.hf.weights import write_shards
from trainkit.formats.tensor_files import write_streamed
from trainkit.formats.weights import WEIGHTS_FILE, checked_finite, is_finite, meta_model
from trainkit.merging import side_files
from trainkit.merging.hf_config import layer_origins, merged_config, restacked
from trainkit.merging.methods import Undefined
from trainkit.merging.methods.operands import Operands
from trainkit.merging.plan import Entry, Plan
from trainkit.merging.sources import HFFiles
from trainkit.seeds import derive_seed
from trainkit.storage import write_json
from trainkit.tokenization.vocabulary import Vocabulary, filler

logger = logging.getLogger(__name__)

# The tensors under way may be this many times the size of the largest.
_ROOM = 1.5


class Output:
    """A planned merge, ready to be written. The constructor checks that its config can be built."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.is_hf = isinstance(plan.first.metadata, HFFiles)
        self.nbytes = sum(each.nbytes for each in plan.meta_tensors.values())
        self._metadata: dict[str, Any] | ModelDescription = (
            merged_config(plan) if self.is_hf else _description(plan)
        )
        kept = plan.vocabulary.donor if self.is_hf else plan.first
        for each in plan.merged:
            if each.system_prompt and each.system_prompt != kept.system_prompt:
                message = "The output drops inference.system_prompt of %s, as it takes the settings of %s"
                logger.warning(message, each.label, kept.label)

    @property
    def description(self) -> ModelDescription | None:
        """That of the trainkit folder which `write` makes, if it makes one."""
        return self._metadata if isinstance(self._metadata, ModelDescription) else None

    def write(self, folder: Path, device: torch.device) -> None:
        plan = self.plan
        files = {WEIGHTS_FILE: plan} if self.is_hf else _by_file(plan)
        with progress_bar("Merging", self.nbytes) as advance:
            for file, part in files.items():
                with closing(_merged(part, device, advance)) as tensors:
                    if self.is_hf:
                        write_shards(folder, part.meta_tensors, tensors)
                    else:
                        write_streamed(folder / file, part.meta_tensors, tensors)
        pinned = plan.request.renamed(lambda name: _relative_name(folder, plan.inputs.named[name].name))
        (folder / MERGE_FILE).write_bytes(pinned.text().encode())
        if isinstance(self._metadata, ModelDescription):
            # The vision weights are merged already, and must not be copied from the first model.
            lineage = self._metadata.lineage
            replace(self._metadata, lineage=lineage and replace(lineage, carried=None)).write(folder)
            copy_processor_files(lineage, folder)
            self._update_tokenizer(folder)
            return
        assert isinstance(plan.vocabulary.donor.metadata, HFFiles)
        plan.vocabulary.donor.metadata.write_side_files(folder)
        self._update_tokenizer(folder)
        write_system_prompt(folder, plan.vocabulary.donor.system_prompt)
        side_files.add_end_ids(folder, self._metadata, _end_ids(plan, "src"))
        write_json(folder / CONFIG_FILE, self._metadata)
        if plan.inputs.are_own and (description := plan.vocabulary.donor.metadata.description):
            add_own_settings(folder, description)

    def _update_tokenizer(self, folder: Path) -> None:
        plan, vocabulary = self.plan, self.plan.vocabulary
        has_hf_tokenizer = isinstance(self._metadata, dict) or isinstance(self._metadata.codec, HFCodec)
        if vocabulary.added and has_hf_tokenizer:
            specials = {token for each in plan.inputs.named.values() for token in each.tokenizer.specials}
            named = plan.request.recipe.tokens.tokens if plan.request.recipe.tokens else ()
            pieces = vocabulary.pieces(plan.inputs.named.values(), named)
            side_files.add_tokens(folder, vocabulary.added, specials, pieces)
        if plan.chat_template and plan.chat_template != vocabulary.donor.tokenizer.chat_template:
            side_files.set_template(folder, plan.chat_template)


def _by_file(plan: Plan) -> dict[str, Plan]:
    """A native folder keeps a wrapper's vision weights in a file of their own."""
    entries: dict[str, list[Entry]] = {}
    for each in plan.entries:
        entries.setdefault(CARRIED_FILE if plan.first.is_carried(each.name) else WEIGHTS_FILE, []).append(
            each
        )
    return {file: replace(plan, entries=each) for file, each in entries.items()}


def _merged(plan: Plan, device: torch.device, advance: Callable[[int], None]) -> Generator[Tensor]:
    """The plan's tensors, in order.

    A chunk is too small to share among threads, so on the CPU each thread takes a tensor of its own.
    """
    threads = torch.get_num_threads()
    # The largest tensor decides the memory that a merge needs, however many threads there are.
    room = _ROOM * max((each.meta.numel() for each in plan.entries), default=0)
    pending, waiting = deque[tuple[Future[Tensor], int]](), deque(plan.entries)
    reader = ThreadPoolExecutor(1, initializer=_use_one_thread)
    workers = ThreadPoolExecutor(threads if device.type == "cpu" else 1, initializer=_use_one_thread)

    def merge(reading: list[Future[tuple[Entry, list[Tensor]]]]) -> Tensor:
        # Taken out of its list, so that nothing else keeps the inputs alive.
        return _merge(plan, device, reading.pop().result())

    def has_room(entry: Entry) -> bool:
        return len(pending) < 2 * threads and sum(size for _, size in pending) + entry.meta.numel() <= room

    try:
        while waiting or pending:
            while waiting and has_room(waiting[0]):
                entry = waiting.popleft()
                pending.append(
                    (workers.submit(merge, [reader.submit(_read, plan, entry)]), entry.meta.numel())
                )
            advance(pending[0][0].result().nbytes)
            yield pending.popleft()[0].result()
    finally:
        for each in workers, reader:
            each.shutdown(wait=False, cancel_futures=True)
        torch.set_num_threads(threads)  # It is also the number that new threads start with.
        # No join: after a second signal in one, Python would exit while the thread is still in torch.
        wait(future for future, _ in pending if not future.cancelled())


def _use_one_thread() -> None:
    torch.get_num_threads()  # A thread's first call sets its number to the process's.
    torch.set_num_threads(1)


def _read(plan: Plan, entry: Entry) -> tuple[Entry, list[Tensor]]:
    tensors = [
        checked_finite(each.source.read(each.name), f"{each.source.label}: {each.name}")
        for each in entry.input_tensors
    ]
    if entry.side:
        pairs = [(each.source, tensor) for each, tensor in zip(entry.input_tensors, tensors, strict=True)]
        base = entry.base.source if entry.base else plan.inputs.base
        tensors = plan.vocabulary.aligned(entry.name, entry.side, pairs, base)
    return entry, tensors


def _merge(plan: Plan, device: torch.device, read: tuple[Entry, list[Tensor]]) -> Tensor:
    (entry, tensors), seed = read, plan.request.recipe.seed
    count, dtype = len(entry.models), entry.meta.dtype
    if entry.values is None:
        result = tensors[0].to(dtype).contiguous()
    else:
        seeds = [derive_seed(seed, "merge", index, entry.name) for index in range(count)]
        first = entry.models[0]
        # Such a method must see a norm's gain, and not its difference from 1.
        is_offset = first.source.is_offset_gain(first.name) and plan.method.sees_origin(
            entry.values, entry.base is not None
        )
        tensors = [each.float() + 1 for each in tensors] if is_offset else tensors
        base = tensors[count] if entry.base else None
        operands = Operands(tensors[:count], base, seeds, torch.float32 if is_offset else dtype, device)
        try:
            result = plan.method(operands, entry.values)
        except Undefined as error:
            raise UserError(f"for {entry.name}, {error}") from error
        result = (result - 1).to(dtype) if is_offset else result
    if not is_finite(result):
        hint = "choose --dtype bf16 or fp32" if dtype == torch.float16 else "lower the weights"
        raise UserError(
            f"the merged {entry.name} is too large for {str(dtype).removeprefix('torch.')}; {hint}"
        )
    return result


def _relative_name(folder: Path, name: str) -> str:
    """A model's name relative to `folder`, so that the saved merge file holds no absolute path."""
    parts = split_adapter(name)
    return "+".join(os.path.relpath(each, folder) if Path(each).is_absolute() else each for each in parts)


def _end_ids(plan: Plan, side: str) -> list[int]:
    """The EOS ids of all the inputs, since the merged model may end its text as any of them does."""
    tokens = plan.vocabulary.tokens[side]
    ends = dict.fromkeys(
        token for each in (plan.vocabulary.donor, *plan.merged) for token in each.tokenizer.ends
    )
    return [tokens.index(each) for each in ends if each in tokens]


def _description(plan: Plan) -> ModelDescription:
    first, names = plan.first.metadata, _by_file(plan)[WEIGHTS_FILE].meta_tensors
    assert isinstance(first, ModelDescription)
    if carried := next(filter(plan.first.is_carried, plan.sliced), None):
        raise UserError(f"{carried} can be sliced only in Hugging Face folders; export the models first")
    stacks, origins = first.architecture.stacks, layer_origins(plan)
    changes: dict[str, Any] = {
        name: restacked(each, origins[f"{name}.layers"]) for name, each in stacks.items()
    }
    changes["share_embeddings"] = "decoder.embeddings.weight" not in names
    changes["share_decoder_embeddings"] = "generator.weight" not in names
    architecture = first.architecture.model_copy(update=changes)
    description = replace(first, architecture=architecture, codec=_codec(plan), step=0)
    wanted = {name: each.shape for name, each in meta_model(description).named_parameters()}
    found = {name: each.shape for name, each in names.items()}
    if mismatched := next((name for name in wanted | found if wanted.get(name) != found.get(name)), None):
        problem = f"the merged {mismatched} would not fit the settings of {plan.first.label}"
        raise UserError(f"{problem}, which the output takes")
    return description


def _codec(plan: Plan) -> TextCodec:
    donor, tokens = plan.vocabulary.donor.metadata, plan.vocabulary.tokens
    assert isinstance(donor, ModelDescription)
    codec, vocabularies = donor.codec, {}
    for side, vocabulary in codec.vocabularies.items():
        named = [filler(index) if each is None else each for index, each in enumerate(tokens[side])]
        vocabularies[side] = Vocabulary(
            named, None if vocabulary.unknown_id is None else vocabulary.tokens[vocabulary.unknown_id]
        )
    if isinstance(codec, HFCodec):
        stop_ids = tuple(dict.fromkeys([*codec.framing.stop_ids, *_end_ids(plan, codec.output_side)]))
        codec = replace(codec, framing=replace(codec.framing, stop_ids=stop_ids))
    return replace(codec, vocabularies=vocabularies)
