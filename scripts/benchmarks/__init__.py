"""Measure trainkit beside its peers. Start it with `scripts/benchmark`."""
