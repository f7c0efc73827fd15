"""Adam and AdamW: one dispatch for each parameter."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from trainkit.kernels.webgpu.gpu import unsupported
from trainkit.kernels.webgpu.registry import aten_kernel
from trainkit.kernels.webgpu.shaders import launch


def _update(
    is_decoupled: bool,
    *tensors: Sequence[Tensor],
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    **others: Any,
) -> None:
    if asked := [name for name, value in others.items() if value is not None and value is not False]:
        raise unsupported(f"fused Adam with {asked[0]}")
    arguments = {
        "rate": lr,
        "eps": eps,
        "kept": 1 - lr * weight_decay * is_decoupled,
        "l2": weight_decay * (not is_decoupled),
        "mean_rate": 1 - beta1,
        "square_decay": beta2,
        "square_rate": 1 - beta2,
        "log_beta1": math.log(beta1) if beta1 else -math.inf,
        "log_beta2": math.log(beta2) if beta2 else -math.inf,
    }
    arguments = {name: float(value) for name, value in arguments.items()}
    for weights, gradients, means, squares, count in zip(*tensors[:4], tensors[5], strict=True):
        writes = {"weights": weights, "means": means, "squares": squares}
        if not all(each.is_contiguous() for each in writes.values()):
            raise unsupported("fused Adam for a parameter that is not contiguous")
        launch(
            "adam", weights.numel(), {"gradients": gradients.contiguous(), "count": count}, writes, arguments
        )


aten_kernel("_fused_adam_")(partial(_update, False))
aten_kernel("_fused_adamw_")(partial(_update, True))
