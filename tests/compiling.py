"""`torch_compile` with torch's tracer and guards, but without the slow making of kernels."""

from contextlib import contextmanager
from functools import partial

import torch

from trainkit.kernels import compile as compile_module


@contextmanager
def counted_compilations(monkeypatch):
    """Yields the list of the graphs that the pieces are traced into."""
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    with monkeypatch.context() as patch:
        patch.setattr(torch, "compile", partial(torch.compile, backend=backend))
        patch.setattr("trainkit.training.build.why_not_compiled", lambda _: None)
        compile_module._compiled.cache_clear()
        try:
            yield graphs
        finally:
            compile_module._compiled.cache_clear()
            torch.compiler.reset()
