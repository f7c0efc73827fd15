"""A CUDA device, faked on the CPU, that refuses mixed devices and notes each wait for the host.

    with fake_cuda() as gpu:
        model = NativeModel(...).materialize(CUDA)
        gpu.reset()
        model(batch).sum().backward()
    assert gpu.waits == []

Its tensors are CPU tensors with a mark on their storage, which tell Python that they are on `cuda:0`. So they
have values and gradients, on any build of torch. (Those that `FakeTensorMode` puts on `cuda` have neither,
and the CPU build cannot index them.) Inside a `FakeTensorMode` they take no memory, for large shapes.

CUDA's own rules are written out here: what waits, what autocast casts, and which kernel attention takes on an
H100 under torch 2.11. None of CUDA's kernels runs. It holds on the thread that entered it.
"""

import traceback
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA = torch.device("cuda", 0)

_NARROW = (torch.float16, torch.bfloat16)
# From ATen/autocast_mode.h, as far as a transformer can meet them.
_AUTOCAST_DOWN = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"}
_AUTOCAST_DOWN |= {"scaled_dot_product_attention"}
_AUTOCAST_UP = {"layer_norm", "softmax", "log_softmax", "logsumexp", "sum", "cumsum", "norm"}
_AUTOCAST_UP |= {"exp", "log", "pow", "__pow__", "rsqrt", "nll_loss"}
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_TAKE_ANY_DEVICES = {"_has_compatible_shallow_copy_type", "__set__", "view_as", "expand_as", "backward"}


class MixedDevices(RuntimeError):
    pass


@dataclass
class Record:
    """What has happened on the device.

    `waits` say what made the host wait, and where. `attention` names each call's kernel: varlen, cudnn,
    flash, efficient or math. `made` has the shape and type of each tensor that took new memory.
    """

    waits: list[str] = field(default_factory=list)
    attention: list[str] = field(default_factory=list)
    made: list[tuple[torch.Size, torch.dtype]] = field(default_factory=list)

    def reset(self):
        for each in (self.waits, self.attention, self.made):
            each.clear()

    def squares(self, side):
        """The shapes that were made whose last two sizes are both at least `side`."""
        return [shape for shape, _ in self.made if len(shape) > 1 and min(shape[-2:]) >= side]

    def wait(self, cause):
        frames = [each for each in traceback.extract_stack() if Path(each.filename) != Path(__file__)]
        frame = next(each for each in reversed(frames) if "torch" not in Path(each.filename).parts)
        self.waits.append(f"{cause} at {Path(frame.filename).name}:{frame.lineno}")


@contextmanager
def fake_cuda(capability=(9, 0)):
    """Within the block, `device: auto` finds it too. Below capability 8 it has no bf16."""
    record, run_backward = Record(), torch.autograd._engine_run_backward
    kernels = _Kernels(record)
    calls = _Calls(record, kernels)

    def backward(*arguments, **options):
        # Our own backward functions are Python, and must see the device too.
        with calls, kernels.placing(None):
            return run_backward(*arguments, **options)

    stand_ins = {
        "torch.Generator": _Generator,
        "torch.accelerator.current_accelerator": lambda check_available=False: torch.device("cuda"),
        "torch.accelerator.device_count": lambda: 1,
        "torch.autograd._engine_run_backward": backward,
        "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
        "torch.cuda.get_device_capability": lambda device=None: capability,
        "torch.cuda.is_bf16_supported": lambda including_emulation=True: capability >= (8, 0),
        "torch.cuda.synchronize": lambda device=None: record.wait("synchronize"),
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in))
        stack.enter_context(patch.object(varlen, "varlen_attn", calls.varlen_attention))
        stack.enter_context(kernels)
        stack.enter_context(calls)
        yield record


def _is_marked(tensor, mark="on_device"):
    return isinstance(tensor, Tensor) and getattr(tensor.untyped_storage(), mark, False)


def _marked(tensor, mark="on_device"):
    setattr(tensor.untyped_storage(), mark, True)
    return tensor


def _tensors(*trees):
    return [each for each in tree_leaves(trees) if isinstance(each, Tensor)]


def _is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return torch._C.Generator("cpu")


class _Kernels(TorchDispatchMode):
    """Marks new tensors, and notes the kernels whose results the host must see."""

    def __init__(self, record):
        super().__init__()
        self._record, self._on_device = record, None

    @contextmanager
    def placing(self, on_device):
        """Where new tensors go. With None they follow their inputs, as in autograd's own formulas."""
        before, self._on_device = self._on_device, on_device
        try:
            yield
        finally:
            self._on_device = before

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        with torch._C.DisableTorchFunction():
            result, inputs = function(*arguments, **options or {}), _tensors(arguments, options)
            follows = not inputs or any(map(_is_marked, inputs))
            if follows and _waits(function, inputs, options or {}):
                self._record.wait(function.__name__)
            if follows if self._on_device is None else self._on_device:
                old = {id(each.untyped_storage()) for each in inputs}
                for each in _tensors(result):
                    if id(each.untyped_storage()) not in old and not each.is_meta:
                        self._record.made.append((_marked(each).shape, each.dtype))
        return result


def _waits(function, inputs, options):
    if function.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put_):
        indices = inputs[1:] if function.overloadpacket is torch.ops.aten.index else inputs[1:-1]
        return any(each.dtype == torch.bool for each in indices)
    return bool(_DATA_DEPENDENT & set(function.tags)) and "output_size" not in options


class _Calls(TorchFunctionMode):
    """Answers for the device in each call that Python makes."""

    def __init__(self, record, kernels):
        super().__init__()
        self._record, self._kernels = record, kernels

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, dict(options or {})
        if name == "__get__" and _is_marked(arguments[0]):
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(function.__self__, "__name__", None)) in answers:
                return answers[attribute]
        if name in ("device", "_parse_to"):
            return function(*arguments, **options)
        if name in ("to", "cpu", "cuda", "pin_memory") and isinstance(arguments[0], Tensor):
            return getattr(self, f"_{name}")(*arguments, **options)
        if name in ("tensor", "as_tensor", "new_tensor"):
            own = CUDA if _is_marked(arguments[0]) else None
            if _is_cuda(options.get("device") or own):
                return self._to(function(*arguments, **options | {"device": "cpu"}), CUDA)
        inputs = _tensors(arguments, options)
        on_device = any(map(_is_marked, inputs))
        if on_device:
            self._check(name, arguments, options, inputs)
            if torch.is_autocast_enabled("cuda") and "out" not in options:
                arguments, options = self._autocast(name, (arguments, options))
        if (device := options.get("device")) is not None:
            on_device = _is_cuda(device)
            options["device"] = "cpu" if on_device else device
        with self._kernels.placing(on_device):
            if on_device and name == "scaled_dot_product_attention":
                return self._attention(*arguments, **options)
            if (
                on_device
                and name == "layer_norm"
                and len({each.dtype for each in _tensors(arguments, options)}) > 1
            ):
                raise RuntimeError("CUDA's layer norm takes its input and its weights in one type")
            return function(*arguments, **options)

    def _check(self, name, arguments, options, inputs):
        if name in ("numpy", "__array__"):
            raise MixedDevices("numpy cannot read a CUDA tensor")
        if name == "tolist":
            self._record.wait(name)
        elif name == "copy_":
            self._note_copy(arguments[1], _is_marked(arguments[0]), options.get("non_blocking", False))
        elif name in ("__getitem__", "__setitem__"):
            self._check_indexing(*arguments)
        elif name not in _TAKE_ANY_DEVICES:
            # A kernel takes a number from the host, but writes to none.
            written = inputs[:1] if name.endswith("_") and not name.endswith("__") else []
            if not all(map(_is_marked, [*written, *(each for each in inputs if each.ndim)])):
                raise MixedDevices(f"{name} got tensors of both the host and the device")

    def _check_indexing(self, tensor, index, *values):
        parts = index if isinstance(index, tuple) else (index,)
        arrays = [each for each in parts if isinstance(each, Tensor | list | np.ndarray)]
        if not _is_marked(tensor) and any(map(_is_marked, arrays)):
            raise MixedDevices("a tensor of the host got indices of the device")
        if _is_marked(tensor) and not all(map(_is_marked, arrays)):
            self._record.wait("indices from the host")
        for value in values:
            is_number = not isinstance(value, Tensor) or not (value.ndim or _is_marked(value))
            if is_number and any(torch.as_tensor(each).dtype != torch.bool for each in arrays):
                self._record.wait("a number from the host")
            elif not is_number and arrays and _is_marked(value) != _is_marked(tensor):
                raise MixedDevices("index_put got tensors of both the host and the device")
            elif not is_number:
                self._note_copy(value, _is_marked(tensor), False)

    def _note_copy(self, source, to_device, non_blocking):
        is_queued = non_blocking and (_is_marked(source, "pinned") or not to_device)
        if isinstance(source, Tensor) and _is_marked(source) != to_device and not is_queued:
            self._record.wait("a copy to the device" if to_device else "a copy to the host")

    def _to(self, tensor, *arguments, copy=False, **options):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        to_device = _is_marked(tensor) if device is None else _is_cuda(device)
        to_device |= any(map(_is_marked, arguments))
        self._note_copy(tensor, to_device, non_blocking)
        with self._kernels.placing(to_device):
            return tensor.to(dtype or tensor.dtype, copy=copy or to_device != _is_marked(tensor))

    def _cpu(self, tensor):
        return self._to(tensor, "cpu")

    def _cuda(self, tensor, device=None, non_blocking=False):
        return self._to(tensor, CUDA, non_blocking=non_blocking)

    def _pin_memory(self, tensor):
        if _is_marked(tensor):
            raise MixedDevices("only a tensor of the host can be pinned")
        return _marked(tensor.clone(), "pinned")

    def _autocast(self, name, tree):
        if name not in _AUTOCAST_DOWN | _AUTOCAST_UP:
            return tree
        dtype = torch.get_autocast_dtype("cuda") if name in _AUTOCAST_DOWN else torch.float32
        with self._kernels.placing(True):
            kinds = (*_NARROW, torch.float32)
            return tree_map_only(Tensor, lambda each: each.to(dtype) if each.dtype in kinds else each, tree)

    def _attention(self, query, key, value, attn_mask=None, **options):
        backends, width, is_narrow = torch.backends.cuda, query.shape[-1], query.dtype in _NARROW
        is_aligned = query.dtype != torch.float64 and width * query.itemsize % 16 == 0
        fitting = {
            "cudnn": backends.cudnn_sdp_enabled() and is_narrow and is_aligned and width <= 128,
            "flash": backends.flash_sdp_enabled() and is_narrow and attn_mask is None and width <= 256,
            "efficient": backends.mem_efficient_sdp_enabled()
            and is_aligned
            and query.shape[1] == key.shape[1],
            "math": True,
        }
        self._record.attention.append(kernel := next(name for name, fits in fitting.items() if fits))
        with sdpa_kernel(SDPBackend.MATH) if kernel == "math" else nullcontext():
            return functional.scaled_dot_product_attention(query, key, value, attn_mask, **options)

    def varlen_attention(self, query, key, value, query_bounds, key_bounds, *longest, window_size=(-1, -1)):
        """query: [queries, heads, width]. key, value: [keys, heads, width]. Bounds are [sequences + 1]."""
        self._record.attention.append("varlen")
        with torch._C.DisableTorchFunction():
            if not all(map(_is_marked, (query, key, value, query_bounds, key_bounds))):
                raise MixedDevices("varlen_attn got a tensor of the host")
            if len({query.dtype, key.dtype, value.dtype}) > 1 or query.dtype not in _NARROW:
                raise RuntimeError("varlen_attn takes one 16-bit type")
            if isinstance(query, FakeTensor):  # The bounds have no values.
                return _within(query, key, value, (-1, -1))
            spans = zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True)
            return torch.cat(
                [_within(query[a:b], key[c:d], value[c:d], window_size) for (a, b), (c, d) in spans]
            )


def _within(query, key, value, window):
    """One sequence, [tokens, heads, width]. `window` is the reach to the left and right; -1 is no limit."""
    left, right = (len(query) + len(key) if each < 0 else each for each in window)
    mask, is_causal = None, right == 0 and left >= len(key) - 1 and len(query) == len(key)
    if not is_causal and (left < len(key) - 1 or right < len(query) - 1):
        # Flash attention aligns the last query with the last key.
        ahead = np.arange(len(key)) - np.arange(len(key) - len(query), len(key))[:, None]
        mask = torch.from_numpy(np.where((-left <= ahead) & (ahead <= right), 0, -np.inf).astype(np.float32))
    heads = (each.float().transpose(0, 1)[None] for each in (query, key, value))
    output = functional.scaled_dot_product_attention(*heads, mask, is_causal=is_causal)
    return output[0].transpose(0, 1).to(query.dtype)
