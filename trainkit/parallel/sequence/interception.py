"""Sends the attention calls of a layer that knows nothing of ranks to another function."""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainkit.errors import UserError


class Interception(TorchFunctionMode):
    """Within the block, `attend` stands in for `scaled_dot_product_attention`."""

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        # A compiled layer must treat the exchange as one opaque call.
        self._attend = torch.compiler.disable(lambda *args, **options: attend(*args, **options))

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if function is functional.scaled_dot_product_attention:
            return self._attend(*args, **options)
        if function is functional.multi_head_attention_forward:
            if options.get("is_causal") and options.get("attn_mask") is not None:
                _check_plainly_causal(options["attn_mask"])
            # No rank has whole rows of weights to return.
            return self._multi_head()(*args, **options | {"need_weights": False})
        return function(*args, **options)

    def _multi_head(self) -> Callable[..., Any]:
        """A mode sees no call inside a function that it handles, so this is a copy that calls ours."""
        original: Any = functional.multi_head_attention_forward
        names = original.__globals__ | {"scaled_dot_product_attention": self._attend}
        names[original.__name__] = FunctionType(original.__code__, names, argdefs=original.__defaults__)
        return names[original.__name__]


def _check_plainly_causal(mask: Tensor) -> None:
    """Told that a mask is causal, `nn.MultiheadAttention` drops it, with whatever else it holds."""
    is_future = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).triu(1)
    if ((mask != 0) != is_future).any():
        raise UserError(
            "the layer's own mask is more than causal; pass the whole sequence's as attention_mask"
        )
