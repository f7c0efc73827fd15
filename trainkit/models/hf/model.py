"""`HFModel`: a model of transformers, with our flat batches going in and our hidden states coming out."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.kernels.device import allocate
from trainkit.kernels.dropout import Dropout
from trainkit.models.base import NO_DROPOUT, Model, ModelInputs
from trainkit.models.hf import library
from trainkit.models.hf.head import OwnHead, WithBias
from trainkit.models.hf.rows import Rows, passes_of
from trainkit.models.hf.wiring import SOURCE, TARGET, Wiring
from trainkit.models.lm_head import LMHead, RewardHead
from trainkit.records import Batch, Integers, tokens_of
from trainkit.seeds import derive_seed
from trainkit.specs.backend import Probed, TransformersSpec
from trainkit.specs.modules import GENERATOR


class _ReachedHead(Exception):
    """Ends the model's forward pass with the head's input, so that no logits are computed."""


def _stop(hidden: Tensor, _: nn.Module) -> Tensor:
    raise _ReachedHead(hidden)


class HFModel(Model):
    """`hf` is transformers' model, less what `Wiring` takes out of it.

    `rates` replace the config's dropout rates, by the recipe's keys. They act if gradients are recorded.
    """

    architecture: TransformersSpec
    hf: Any
    generator: Any

    def __init__(
        self, architecture: TransformersSpec, vocabulary_size: int, rates: Mapping[str, float] | None = None
    ) -> None:
        super().__init__()
        self.architecture, self.estimator = architecture, None
        self.probed = architecture.probed or Probed()
        hf = build_pristine(architecture, vocabulary_size, rates)
        ties = architecture.share_embeddings, architecture.share_decoder_embeddings
        wiring = Wiring(self, hf, shares_embeddings=ties[0], shares_head=ties[1])
        self.origins, self.constants, self.hf_paths = wiring.origins, wiring.constants, wiring.hf_paths
        self.linears, self.transposed = wiring.linears, wiring.transposed
        adaptable = {*wiring.linears, SOURCE, TARGET, GENERATOR}
        self.opaque = frozenset(path for path, _ in self.named_modules() if path not in adaptable)
        casting = {f"{path}.weight" for path in adaptable - wiring.inspected}
        self.uncast = frozenset(self.origins.keys() - casting)
        self._buffers_are_on = torch.device("cpu")
        self.score = RewardHead(self.generator.in_features) if architecture.add_score else None

    def materialize(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Self:
        """The weights that 16 bits would break stay in fp32, as they do in transformers."""
        for name in self.kept_in_fp32(dtype):
            self.get_parameter(name).requires_grad_(False)
        allocate(self, device, dtype)
        return self

    def kept_in_fp32(self, dtype: torch.dtype) -> list[str]:
        patterns = [each.replace("*", ".*") for each in self.hf._get_dtype_plan(dtype)]
        origins = {name: self.origins[name] for name, _ in self.named_parameters() if name in self.origins}
        return [
            name
            for name, origin in origins.items()
            if origin.integer_dtype or any(re.search(each, origin.names[0]) for each in patterns)
        ]

    @property
    def device(self) -> torch.device:
        """Under an adapter, validation's copy may have no parameter until a block runs."""
        return self.get_submodule(TARGET).weight.device  # type: ignore[return-value]

    @property
    def lm_head(self) -> LMHead:
        probed, layer = self.probed, self.generator
        if probed.has_own_head:
            return OwnHead(layer)
        if probed.logit_bias:
            path, _, attribute = probed.logit_bias.rpartition(".")
            layer = WithBias(layer, getattr(self.get_submodule(path), attribute))
        return LMHead(layer, scale=probed.logit_scale, softcap=probed.logit_softcap, reward=self.score)

    def blocks(self) -> list[nn.Module]:
        def outermost(module: nn.Module) -> Iterator[nn.Module]:
            is_list = isinstance(module, nn.ModuleList | nn.Sequential)
            for child in module.children():
                is_block = is_list and library.is_block(child, self.hf)
                yield from [child] if is_block else outermost(child)

        return list(dict.fromkeys(outermost(self.hf)))

    def inputs(self, batch: Batch) -> ModelInputs:
        """Copies nothing yet: each forward pass lays its own rows out."""
        return ModelInputs(None, cast(Any, None), None, batch, slice(None), batch.rows)

    def forward(self, batch: Batch | ModelInputs, dropout: Dropout = NO_DROPOUT) -> Tensor:
        batch = batch.batch if isinstance(batch, ModelInputs) else batch
        group = 1 if self.probed.batching == "single" else batch.group
        passes = passes_of(batch.source_lengths, batch.target_lengths, self.probed.batching, group)
        with self._seeded(dropout) if dropout.path else nullcontext():
            states = [self.one_pass(batch.select(each)) for each in passes]
        if len(states) == 1:
            return states[0]
        order = np.concatenate([tokens_of(batch.target_lengths, each) for each in passes])
        return torch.cat(states)[self.ids(order.argsort())]

    def one_pass(self, batch: Batch) -> Tensor:
        """As `forward`, in one call of the model."""
        rows = Rows.of(batch.target_lengths, packs=self.probed.batching == "packed")
        # Padding comes last, where no token sees it. A mask would only rule out the fastest kernel.
        ids = self.ids(rows.filled(batch.inputs, int(batch.inputs[-1])))
        keys = {"position_ids": self.ids(rows.filled(rows.within, 0))} if rows.is_packed else {}
        if batch.source is None or batch.source_lengths is None:
            keys["input_ids"] = ids
        else:
            keys |= {"decoder_input_ids": ids, **self.encoder_inputs(batch.source, batch.source_lengths)}
        try:
            # With a cache, transformers would not look for the boundaries of packed sequences.
            states = self.run(None if self.probed.has_own_head else _stop, use_cache=False, **keys).logits
        except _ReachedHead as reached:
            (states,), reached.args = reached.args, ()
        states = states.flatten(0, 1)
        return states if rows.is_full else states.index_select(0, self.ids(rows.places))

    def encoder_inputs(self, source: Integers, lengths: Integers) -> dict[str, Tensor]:
        rows, padding = Rows.of(lengths), getattr(self.hf.config, "pad_token_id", None) or 0
        return {
            "input_ids": self.ids(rows.filled(source, padding)),
            "attention_mask": self.ids(rows.filled(1, 0)),
        }

    def run(self, at_head: Callable[[Tensor, nn.Module], Tensor] | None = None, **inputs: Any) -> Any:
        """transformers' own forward pass. `at_head` gets the head's input and the head, and stands for it."""
        self.prepare()
        head = self.hf.get_submodule(self.hf_paths[GENERATOR])
        head.intercept = at_head
        try:
            with library.quietly():
                return self.hf(**inputs, return_dict=True)
        finally:
            head.intercept = None

    def prepare(self) -> None:
        """Sets the mode, and moves the buffers, which `allocate` leaves alone, to the weights' device."""
        if self.hf.training != torch.is_grad_enabled():
            self.hf.train(torch.is_grad_enabled())
        if self._buffers_are_on != (device := self.device):
            for module in self.modules():
                for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                    setattr(module, name, buffer.to(device))
            self._buffers_are_on = device

    @contextmanager
    def _seeded(self, dropout: Dropout) -> Iterator[None]:
        """transformers draws its dropout and its routers' noise from torch's global generators."""
        device, seed = self.device, derive_seed(*dropout.path)
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                torch.get_device_module(device).manual_seed(seed)
            yield


def build_pristine(
    architecture: TransformersSpec, vocabulary_size: int, rates: Mapping[str, float] | None = None
) -> Any:
    """transformers' model on the meta device, with room for any added tokens."""
    config = library.read_config(architecture.config)
    library.set_dropout_rates(config, rates or {})
    if added := vocabulary_size - architecture.vocabulary_size:
        for part in library.text_configs(config):
            if "vocab_size" in vars(part):
                part.vocab_size += added
    return library.build(config)
