"""Counts the bytes of the tensors that are alive, operator by operator."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import trainkit
from trainkit.training.engine import Engine


class Allocations(TorchDispatchMode):
    """`peak` is of the tensors that were made within the block."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak, self._known = 0, 0, set()

    def leave_out(self, tensors):
        """Views of these would otherwise count as new."""
        self._known |= {id(each.untyped_storage()) for each in tensors if isinstance(each, torch.Tensor)}

    def _count(self, tensors):
        for tensor in tree_leaves(tensors):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self._known:
                    self._known.add(id(storage))
                    self.alive += storage.nbytes()
                    weakref.finalize(storage, self._forget, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.alive)

    def _forget(self, key, size):
        self._known.discard(key)
        self.alive -= size

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self._count(result)
        return result


def planned_and_held(project, monkeypatch, keys):
    """The bytes of gradients and activations at their peak."""
    keys, allocations, forward_backward = (
        [*keys, "training.train_steps=2"],
        Allocations(),
        Engine.forward_backward,
    )

    def counted(engine, *arguments):
        allocations.leave_out([*engine.state.model.parameters(), *engine.state.frozen.values()])
        with allocations:
            return forward_backward(engine, *arguments)

    monkeypatch.setattr(Engine, "forward_backward", counted)
    trainkit.build_vocab(project.recipe_file, keys)
    memory = trainkit.check(project.recipe_file, keys)["memory_bytes"]
    project.train(*keys)
    return memory["activations"] + memory["gradients"], allocations.peak
