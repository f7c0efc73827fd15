"""Runs under a memory limit that leaves a tiny model little room."""

import re
from contextlib import contextmanager
from unittest.mock import patch

import trainkit
from trainkit.parallel.step_runner import StepRunner
from trainkit.training import engine
from trainkit.training.memory.planner import MemoryBudget


@contextmanager
def machine_with(free, capacity=2**40):
    """Python and torch, which would dwarf the model, take none of it. Yields each step's passes."""
    counts, run = [], StepRunner.run

    def memory(_device, limit, _ranks):
        return MemoryBudget(limit or free, 0, limit or capacity)

    def counted(passes, batches, *others):
        counts.append(len(batches))
        return run(passes, batches, *others)

    with (
        patch.object(MemoryBudget, "of", memory),
        patch.object(StepRunner, "run", counted),
        # It would slow every later test of this process.
        patch.object(engine, "return_large_blocks"),
    ):
        yield counts


def limit_for(recipe, keys, share):
    """One that leaves about that share of what the activations take with every block checkpointed."""
    with machine_with(2**40):
        trainkit.build_vocab(recipe, keys, force=True)
        memory = trainkit.check(recipe, [*keys, "training.use_ckpting=block"])["memory_bytes"]
    return int((sum(memory.values()) - (1 - 1.15 * share) * memory["activations"]) / 0.97)


def train_within(free, recipe, keys):
    with machine_with(free) as counts:
        trainkit.train(recipe, keys)
    return counts


def advised(error):
    """The overrides of each option in a refusal."""
    return [re.findall(r"training\.\w+=[\w.]+", line) for line in str(error).splitlines() if "=" in line]
