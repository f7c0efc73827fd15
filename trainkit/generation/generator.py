"""Continuous batching: requests join and leave a running batch, between any two of its steps."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from trainkit.data.rows import Ragged
from trainkit.errors import UserError
from trainkit.generation.beam import BeamSearch
from trainkit.generation.ensemble import Ensemble, EnsembleRunner
from trainkit.generation.request import Completion, Delta, Request, SamplingParams
from trainkit.generation.sampling import Sampling
from trainkit.generation.search import RequestState, Search
from trainkit.kernels.attention import WITHOUT_CUDNN, by_window
from trainkit.kernels.device import to_device
from trainkit.models.base import DecodingCache, DecodingRunner, Model, StackInputs
from trainkit.models.block import EncoderOutput
from trainkit.models.kv_cache import CrossAttentionCache, KVCache, SelfAttentionCache, attend_by_rows
from trainkit.models.shared_prefixes import distinct_tokens
from trainkit.models.transformer import NativeModel
from trainkit.records import Integers

# Each search has calls of its own for attention and for its choice, which fewer requests do not repay.
_MERGED_BELOW = 24


class Generator:
    """Generates token ids. A request gets what it would get alone, to rounding.

    All running requests share one pass through the model. Those that have the same parameters and join
    together share a `Search`, and small searches are merged. The caller decides how many run at once.
    It makes no collective call itself, so ranks may take different numbers of steps.
    """

    def __init__(self, model: Model | Ensemble) -> None:
        ensemble = model if isinstance(model, Ensemble) else Ensemble([model])
        self._members = runners = list(map(_runner_for, ensemble.models))
        if len(runners) > 1 and any(isinstance(each, ModelRunner) and each.short_length for each in runners):
            raise UserError("a model with LongRoPE cannot be part of an ensemble; predict with it alone")
        self._runner: DecodingRunner = EnsembleRunner(ensemble, runners) if len(runners) > 1 else runners[0]
        self._ids = count()
        self._waiting: dict[int, Request] = {}
        self._running: list[Search] = []

    @property
    def shares_passes(self) -> bool:
        """Whether requests that joined at different steps still take one pass. Not in `transformers`."""
        return all(isinstance(each, ModelRunner) for each in self._members)

    @property
    def has_requests(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, request: Request) -> int:
        """Returns the request's id. It joins the batch at the next step."""
        if not request.prompt or bool(request.source) != self._runner.has_encoder:
            raise ValueError("a request needs a prompt, and a source if and only if the model has an encoder")
        if request.params.max_length < 1 or not request.params.end_ids:
            raise ValueError("a request needs a positive max_length and an end token")
        self._waiting[request_id := next(self._ids)] = request
        return request_id

    def abort(self, request_id: int) -> None:
        """Drops a request, which gets no more deltas. It may have finished already."""
        self._waiting.pop(request_id, None)
        for search in self._running:
            search.keep(np.array([each.id != request_id for each in search.states]))
        self._running = [each for each in self._running if each.states]

    @torch.no_grad()
    def step(self, *, streams: bool = True) -> list[Delta]:
        """Extends every request by one token, and waits for the device once.

        Unless it `streams`, a request gets only its last delta.
        """
        rebuilt = self._rebuild_stale_caches()
        searches, proposals = self._running, []
        if searches:
            caches, tokens = [each.cache for each in searches], [each.last_tokens for each in searches]
            logits = self._runner.decode(caches, tokens)
            proposals += [search.propose(rows) for search, rows in zip(searches, logits, strict=True)]
        for moved, logits_again in rebuilt:
            searches.append(moved)
            proposals.append(moved.propose(logits_again))
        joining: dict[SamplingParams, list[RequestState]] = {}
        for request_id, request in self._waiting.items():
            joining.setdefault(request.params.search_key, []).append(RequestState(request_id, request))
        self._waiting = {}
        for params, states in joining.items():
            cache, first_logits = self._prefill([each.request for each in states])
            search: Search = (BeamSearch if params.beam_size > 1 else Sampling)(states, cache)
            searches.append(search)
            proposals.append(search.propose(first_logits))

        deltas = []
        for search, proposal in zip(searches, _to_host(proposals), strict=True):
            deltas += search.accept(proposal, streams=streams)
        self._running = _merged([each for each in searches if each.states])
        return deltas

    def _prefill(self, requests: list[Request]) -> tuple[DecodingCache, Tensor]:
        """Reads a prompt once, however many samples of it are asked for."""
        keys = [(tuple(each.prompt), tuple(each.source or ())) for each in requests]
        distinct = dict(zip(keys, requests, strict=True))
        cache, logits = self._runner.prefill(list(distinct.values()))
        if len(distinct) == len(requests):
            return cache, logits
        numbers = {key: number for number, key in enumerate(distinct)}
        copies = np.array([numbers[each] for each in keys])
        cache.fork(copies)
        return cache, logits[to_device(copies, logits.device)]

    def _rebuild_stale_caches(self) -> list[tuple[Search, Tensor]]:
        """Takes out the requests that outgrow LongRoPE's short table now, and reads their tokens again.

        The other table changes every key and value. Returns each new search with its logits.
        """
        runner, rebuilt = self._runner, list[tuple[Search, Tensor]]()
        if not (isinstance(runner, ModelRunner) and runner.short_length):
            return rebuilt
        for search in self._running:
            if (is_stale := search.sequence_lengths == runner.short_length + 1).any():
                moved = search.split_off(is_stale)
                moved.cache, logits = runner.prefill([each.request for each in moved.states], moved.outputs)
                rebuilt.append((moved, logits))
        self._running = [each for each in self._running if each.states]
        return rebuilt

    def generate(self, requests: Iterable[Request]) -> list[Completion]:
        """Runs `requests` as one batch to their ends, and returns their completions in the same order."""
        if self.has_requests:
            raise RuntimeError("`generate` would lose the deltas of the requests that are running")
        ids, completions = [self.add(each) for each in requests], dict[int, Completion]()
        while self.has_requests:
            for delta in self.step(streams=False):
                if delta.completion:
                    completions[delta.request_id] = delta.completion
        return [completions[each] for each in ids]


class ModelRunner:
    """Makes all of a generator's calls on the model. None of them waits for the device.

    With LongRoPE, a cache is stale once its sequence is longer than `short_length`.
    """

    def __init__(self, model: NativeModel) -> None:
        self._model = model
        self._head = model.lm_head
        self._device = model.device
        self._windows = model.decoder.config.windows
        self.has_encoder = model.encoder is not None
        rope, rotates = (
            model.decoder.config.rope_config,
            model.architecture.position_encoding_type == "Rotary",
        )
        has_tables = rotates and rope.scaling_type == "longrope"
        self.short_length = rope.original_max_position_embeddings if has_tables else None
        self._no_source: Tensor | None = None

    def prefill(
        self, requests: Sequence[Request], outputs: Sequence[Sequence[int]] = ()
    ) -> tuple[KVCache, Tensor]:
        """Reads prompts and sources into a new cache. Returns it, and logits as [rows, vocabulary].

        A request has one row, unless there are `outputs`: the tokens so far of each of its hypotheses.
        """
        model, device, softcap = self._model, self._device, self._model.decoder.config.attention_softcap
        outputs = outputs or [()] * len(requests)
        hypotheses = len(outputs) // len(requests)
        rows = [each for each in requests for _ in range(hypotheses)]
        tokens = Ragged.of([[*each.prompt, *output] for each, output in zip(rows, outputs, strict=True)])
        lengths, memory = tokens.lengths, None
        inputs = model.stack_inputs("decoder", tokens.values, lengths)
        prompts = np.array([len(each.prompt) for each in requests])
        shape = prompts, lengths[::hypotheses] - prompts, hypotheses
        caches = {
            window: SelfAttentionCache(inputs.attend, *shape, window, softcap, device)
            for window in set(self._windows)
        }
        cache = KVCache(device, caches)
        if model.encoder:
            sources = Ragged.of([each.source or [] for each in rows])
            attend = model.cross_attention(lengths, sources.lengths)
            cache.cross_attention = CrossAttentionCache(attend, sources.lengths, softcap, device)
            states = model.encoder(model.stack_inputs("encoder", sources.values, sources.lengths))
            memory = EncoderOutput(states, cache.cross_attention)
            # From now on the cache has the sources' keys and values, so no state is left to project.
            self._no_source = memory.states[:0].clone()
        inputs = replace(inputs, attend=by_window(caches, self._windows))
        last = model.ids(np.cumsum(lengths) - 1)
        if len(rows) > 1 and not (model.encoder or self.short_length):
            # Chats begin with the same system prompt.
            inputs, places = distinct_tokens(inputs, tokens.values, lengths)
            last = places[last]
        hidden = model.decoder(inputs, memory)
        if cache.cross_attention and hypotheses > 1:
            cache.cross_attention.select(np.arange(0, len(rows), hypotheses))
        return cache, self._head.logits(hidden[last])

    def decode(self, caches: Sequence[KVCache], tokens: Sequence[Integers]) -> Sequence[Tensor]:
        """Appends tokens, [rows], to each cache, in one pass. Returns their logits: [rows, vocabulary]."""
        rows, memory = [len(each) for each in tokens], None
        ids = to_device(np.concatenate(tokens), self._device)
        positions = np.concatenate([each.advance() for each in caches])
        attend = attend_by_rows([by_window(each.self_attention, self._windows) for each in caches], rows)
        if self._no_source is not None:
            crosses = [each.cross_attention for each in caches if each.cross_attention]
            memory = EncoderOutput(self._no_source, attend_by_rows(crosses, rows))
        # cuDNN would build a graph for each key length, and so for each token.
        with sdpa_kernel(WITHOUT_CUDNN) if ids.is_cuda else nullcontext():
            inputs = StackInputs(ids, to_device(positions, self._device), positions + 1, attend)
            hidden = self._model.decoder(inputs, memory)
        logits = self._head.logits(hidden)
        return logits.split(rows) if len(rows) > 1 else [logits]


def _merged(searches: list[Search]) -> list[Search]:
    """A large search stays apart: merging copies its cache, and pads it to the other's length."""
    if len(searches) < 2:
        return searches
    kept, small = [], dict[SamplingParams, Search]()
    for search in searches:
        key = search.states[0].request.params.search_key
        if len(search.states) < _MERGED_BELOW and (first := small.pop(key, None)):
            first.merge(search)
            search = first
        else:
            kept.append(search)
        if len(search.states) < _MERGED_BELOW:
            small[key] = search
    return kept


def _runner_for(model: Model) -> DecodingRunner:
    if isinstance(model, NativeModel):
        return ModelRunner(model)
    from trainkit.models.hf.decoding import HFModel, HFRunner  # It loads transformers.

    assert isinstance(model, HFModel)
    return HFRunner(model)


def _to_host(groups: list[list[Tensor]]) -> list[list[NDArray[Any]]]:
    """Fetches all the tensors in one copy, and so with one wait for the device."""
    if not groups or groups[0][0].is_cpu:
        return [[each.numpy() for each in group] for group in groups]
    # With the widest types first, each tensor stays aligned.
    tensors = sorted((each for group in groups for each in group), key=lambda each: -each.itemsize)
    joined = torch.cat([each.contiguous().view(-1).view(torch.uint8) for each in tensors]).cpu()
    parts = dict(zip(map(id, tensors), joined.split([each.nbytes for each in tensors]), strict=True))
    return [[parts[id(each)].view(each.dtype).view(each.shape).numpy() for each in group] for group in groups]
