"""Random tensors in awkward layouts, and the comparison of an operator on WebGPU with the CPU's."""

import os
import traceback
from importlib import import_module
from random import Random

import torch
from torch.utils._pytree import tree_leaves

from trainkit.errors import UserError
from trainkit.kernels.device import pick_device
from trainkit.kernels.webgpu.adapter import chosen_adapter


def why_no_adapter(variables):
    os.environ.clear()
    os.environ.update(variables)
    try:
        chosen_adapter()
    except UserError as error:
        return str(error)
    return None


def run_test(module, name, arguments, folder):
    """Returns the traceback of a failure."""
    os.chdir(folder)
    try:
        getattr(import_module(module), name)(**arguments)
    except BaseException:
        return traceback.format_exc()
    return None


def webgpu():
    return pick_device("webgpu")


def gpu():
    webgpu()  # Without wgpu, these modules must still import, to be skipped.
    return import_module("trainkit.kernels.webgpu.gpu").gpu()


class Draw(Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.generator = torch.Generator().manual_seed(self.getrandbits(32))

    def size(self, *, least=0):
        return max(least, self.choice([0, 1, 2, 3, 5, 5, 7, 7, 13, 17, 33, 67]))

    def shape(self, rank=None, *, least=0):
        return [self.size(least=least) for _ in range(self.randint(1, 3) if rank is None else rank)]

    def floats(self, *shape):
        return self.strided(torch.randn(shape, generator=self.generator))

    def integers(self, low, high, *shape):
        return self.strided(torch.randint(low, high, shape, generator=self.generator))

    def like(self, values):
        """Floats that broadcast to its shape."""
        return self.floats(*(self.choice([size, size, 1]) for size in values.shape[self.randint(0, 1) :]))

    def strided(self, values):
        """The same values: contiguous, or permuted, with gaps and at an offset."""
        if not values.ndim or self.random() < 0.3:
            return values
        order, step = self.sample(range(values.ndim), values.ndim), self.randint(1, 2)
        room = values.new_zeros([step * values.shape[each] + 1 for each in order])
        view = room[(slice(1, None, step),) * values.ndim].permute(*map(order.index, range(values.ndim)))
        return view.copy_(values)


def moved(values, device):
    """A copy that keeps the strides and the offset."""
    if not isinstance(values, torch.Tensor):
        return values
    memory = values.new_empty(0).set_(values.untyped_storage()).to(device, copy=True)
    return memory.as_strided(values.shape, values.stride(), values.storage_offset())


def assert_as_on_cpu(function, *arguments, backward=True, tolerance=2e-5):
    """Compares the results, and the gradient of each float argument."""
    found = []
    for device in (torch.device("cpu"), webgpu()):
        inputs = [moved(each, device) for each in arguments]
        leaves = [
            each.requires_grad_()
            for each in inputs
            if backward and isinstance(each, torch.Tensor) and each.is_floating_point()
        ]
        results = tree_leaves(function(*inputs))
        assert all(each.device == device for each in results)
        if outputs := [each for each in results if each.requires_grad]:
            draw = Draw(0)
            seeds = [moved(draw.floats(*each.shape).to(each.dtype), device) for each in outputs]
            results += torch.autograd.grad(outputs, leaves, seeds, allow_unused=True, materialize_grads=True)
        found.append([each.detach().cpu() for each in results])
    shapes = [
        (tuple(each.shape), each.stride()) if isinstance(each, torch.Tensor) else each for each in arguments
    ]
    for theirs, ours in zip(*found, strict=True):
        margin = tolerance if theirs.is_floating_point() else 0
        torch.testing.assert_close(
            ours, theirs, rtol=margin, atol=margin, equal_nan=True, msg=lambda text: f"{text}\n{shapes}"
        )
