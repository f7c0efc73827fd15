"""Sequence parallelism: exact attention across ranks. Tensors are [tokens, batch, heads, head dim]."""
