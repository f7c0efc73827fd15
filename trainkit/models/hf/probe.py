"""Runs the real model on a few tokens, to find which shortcuts give what its own forward pass does."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.errors import UserError
from trainkit.kernels.dropout import Dropout
from trainkit.models.hf import library
from trainkit.models.hf.decoding import HFRunner
from trainkit.models.hf.model import HFModel
from trainkit.models.hf.streamed import StreamedWeights
from trainkit.records import Batch
from trainkit.specs.backend import Batching, Decoding, Probed

_LENGTHS, _SOURCE_LENGTHS = (17, 11, 4, 2), (6, 11, 4, 2)
# As a share of the logits' spread. fp32's rounding stays well below it.
_TOLERANCE = 5e-4
# The head's outputs that reveal a bias, a scale and a cap.
_PLANTED = (0.0, 2.0**-12, 2.0**24)
_MOST_RESIDENT_BYTES = 2**32
# Other kinds of layer may count tokens in chunks, or compress them, at lengths that no short text reaches.
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class _Example:
    prompt: list[int]
    source: list[int] | None


@torch.no_grad()
def probe(model: HFModel, read: Callable[[str], Tensor], device: torch.device) -> Probed:
    """`model` is on the meta device, and `read` gives its weights. It always computes in fp32."""
    is_large = sum(each.nbytes for each in model.parameters()) > _MOST_RESIDENT_BYTES
    weights = StreamedWeights(model, lambda name: read(name).to(device).float(), streams=is_large)
    try:
        trials = _Probe(model)
        probed = trials.run()
        _check_unchanged(model, weights)
        training_error = trials.training_error()
        _check_unchanged(model, weights)
        return probed.model_copy(update={"training_error": training_error})
    except (UserError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise _refusal(model, f"it does not run on token ids alone ({library.reason(error)})") from error


def _check_unchanged(model: HFModel, weights: StreamedWeights) -> None:
    """Validation shares the weights that train, and each rank would change its own in another way."""
    if name := weights.first_changed():
        raise _refusal(model, f"it changes {model.origins[name].names[0]} as it runs")


def _refusal(model: HFModel, reason: str) -> UserError:
    return UserError(f"trainkit cannot run this {model.architecture.model_type} model: {reason}")


class _Probe:
    """Each trial sets `model.probed`, and compares the outcome with the logits of each example alone."""

    def __init__(self, model: HFModel) -> None:
        self._model, self._config = model, model.hf.config
        size, random = model.architecture.vocabulary_size, np.random.default_rng(0)

        def text(length: int) -> list[int]:
            # Special tokens are at either end of a vocabulary.
            return random.integers(size // 8, size // 2, length).tolist()

        sources = [text(each) if model.architecture.encoder else None for each in _SOURCE_LENGTHS]
        self._examples = [
            _Example(text(length), each) for length, each in zip(_LENGTHS, sources, strict=True)
        ]
        self._other_ending = text(len(_PLANTED))

    def run(self) -> Probed:
        model = self._model
        model.probed = Probed(version=library.VERSION)
        if not all(each.isfinite().any(1).all() and not each.isnan().any() for each in self._expected):
            raise _refusal(model, "its logits are not finite; check its weights")
        first, kept = self._examples[0], _LENGTHS[0] - len(_PLANTED)
        altered = _Example([*first.prompt[:kept], *self._other_ending], first.source)
        if not _are_close(self._own_logits(altered)[:kept], self._expected[0][:kept]):
            raise _refusal(model, "it is not causal, as a token's logits depend on the tokens after it")
        if not self._batch_agrees(1):
            raise _refusal(model, "its logits change when it is given no attention mask")
        self._keep_if(lambda: self._batch_agrees(1), self._head_settings)
        for batching in self._batchings():
            if self._keep_if(partial(self._batch_agrees, len(_LENGTHS)), partial(dict, batching=batching)):
                break
        for decoding in self._decodings():
            if self._keep_if(self._decoding_agrees, partial(dict, decoding=decoding)):
                break
        return model.probed

    def training_error(self) -> str | None:
        """Some models train only on certain lengths."""
        first = self._examples[0]
        batch = Batch.of([first.prompt], [first.prompt], [first.source] if first.source else None)
        try:
            with torch.enable_grad():
                self._model(batch, Dropout(path=("probe",)))
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            return library.reason(error)
        return None

    def _keep_if(self, agrees: Callable[[], bool], changes: Callable[[], dict[str, Any]]) -> bool:
        before = self._model.probed
        try:
            self._model.probed = before.model_copy(update=changes())
            if agrees():
                return True
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:  # A model may refuse a shortcut in any way.
            pass
        self._model.probed = before
        return False

    @cached_property
    def _expected(self) -> list[Tensor]:
        return [self._own_logits(each) for each in self._examples]

    def _own_logits(self, example: _Example, at_head: Any = None) -> Tensor:
        """[tokens, vocabulary]"""
        ids = self._model.ids(np.array([example.source or example.prompt]))
        keys = {"decoder_input_ids": self._model.ids(np.array([example.prompt]))} if example.source else {}
        output = self._model.run(
            at_head, input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **keys
        )
        return output.logits[0].float()

    def _head_settings(self) -> dict[str, Any]:
        """What follows the head, from the logits that come of known outputs of it."""

        def plant(hidden: Tensor, head: nn.Module) -> Tensor:
            output = head(hidden)
            output[0, : len(_PLANTED)] = output.new_tensor(_PLANTED)[:, None]
            return output

        model = self._model
        bias, small, large = self._own_logits(self._examples[0], plant)[: len(_PLANTED)]
        if bias.any() or model.generator.bias is None:
            # One that is zero must be found too, or a model that is merged from this one might lose it.
            constants = ((name, model.get_parameter(name)) for name in sorted(model.constants))
            found = (name for name, each in constants if not each.is_meta and each.flatten().equal(bias))
            if name := next(found, None):
                return {"has_own_head": False, "logit_bias": name}
        scale, cap = (float(f"{each.median():.7g}") for each in (small / _PLANTED[1], large))
        is_capped = cap < scale * _PLANTED[2] / 2
        return {"has_own_head": False, "logit_scale": scale, "logit_softcap": cap if is_capped else None}

    @cached_property
    def _reads_longest(self) -> bool:
        """Whether the longest sequence in a batch picks the rotary frequencies of all, as in LongRoPE."""
        return "longrope" in str(library.settings(self._config, "rope"))

    def _batchings(self) -> list[Batching]:
        kinds = {each for kinds in library.settings(self._config, "^layer_types$").values() for each in kinds}
        may_pack = kinds <= _PLAIN_LAYERS and not self._model.architecture.encoder
        return [] if self._reads_longest else ["packed", "padded"] if may_pack else ["padded"]

    def _decodings(self) -> list[Decoding]:
        if self._reads_longest or self._model.architecture.encoder:
            return [] if self._reads_longest else ["plain"]
        return (
            ["padded", "positions", "plain"]
            if self._model.probed.batching == "packed"
            else ["positions", "plain"]
        )

    def _batch_agrees(self, count: int) -> bool:
        texts, sources = zip(*((each.prompt, each.source) for each in self._examples[:count]), strict=True)
        batch, expected = (
            Batch.of(texts, texts, sources if sources[0] else None),
            torch.cat(self._expected[:count]),
        )
        logits = self._model.lm_head.logits(self._model(batch))
        return (
            _are_close(logits[:, : expected.shape[1]], expected)
            and not logits[:, expected.shape[1] :].isfinite().any()
        )

    def _decoding_agrees(self) -> bool:
        """Reads prompts, and then two tokens, after copying, reordering and dropping rows as a beam does."""
        runner, examples = HFRunner(self._model), self._examples[:3]
        lengths = np.array(
            [9, 9, 2] if runner.has_encoder or self._model.probed.decoding != "padded" else [14, 4, 2]
        )
        prompts = [
            _Example(each.prompt[:size], each.source) for each, size in zip(examples, lengths, strict=True)
        ]
        cache, logits = runner.prefill(prompts)
        rows, found = np.arange(len(examples)), [(logits, np.arange(len(examples)), lengths)]
        for parents in (np.array([1, 0, 0, 2]), np.array([2, 0])):
            cache.select(parents, None)
            rows, lengths = rows[parents], lengths[parents] + 1
            tokens = np.array(
                [examples[row].prompt[size - 1] for row, size in zip(rows, lengths, strict=True)]
            )
            found.append((runner.decode([cache], [tokens])[0], rows, lengths))
        ours = torch.cat([logits for logits, _, _ in found])
        expected = torch.stack(
            [
                self._expected[row][size - 1]
                for _, rows, sizes in found
                for row, size in zip(rows, sizes, strict=True)
            ]
        )
        return _are_close(ours[:, : expected.shape[1]], expected)


def _are_close(found: Tensor, expected: Tensor) -> bool:
    """Both are [tokens, vocabulary]. A model may ban tokens by a huge negative logit."""
    is_allowed = expected > -1e9
    spread = (expected - expected.median(1, keepdim=True).values)[is_allowed].abs().median()
    return torch.allclose(found, expected, rtol=1e-6, atol=float(_TOLERANCE * spread))
