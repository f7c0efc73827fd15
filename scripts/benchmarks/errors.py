"""The error that ends a benchmark."""


class BenchmarkError(Exception):
    """A failure whose message says enough, so it is shown without a traceback."""
