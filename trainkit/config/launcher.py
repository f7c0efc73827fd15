"""The rank and world size that torchrun, srun or mpirun gives a process through its environment."""

import os
import re
from dataclasses import dataclass

from trainkit.errors import UserError

# For each launcher, the variables that hold the rank, world size, local rank and local world size. srun comes
# last, because it may have started any of the others.
_VARIABLES = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "mpirun": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", ""),
    "mpiexec": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", ""),
    # A batch script has SLURM_NTASKS too, but only srun's tasks belong to a step.
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
}
_FIRST_HOST = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")


@dataclass(frozen=True)
class RankEnv:
    """A process's place in a job, as its launcher gives it.

    node_ranks: empty if the launcher does not say.
    host, port: the store's address. None leaves it to the recipe.
    store_is_up: the launcher serves the store at that address; otherwise rank 0 does.
    tunnel_port: a loopback port through which to reach the store.
    """

    launcher: str
    rank: int
    size: int
    local_rank: int
    node_ranks: tuple[int, ...] = ()
    host: str | None = None
    port: int | None = None
    store_is_up: bool = False
    tunnel_port: int | None = None


def rank_env() -> RankEnv | None:
    """None if no launcher started this process, or if the world size is 1."""
    for launcher, names in _VARIABLES.items():
        rank, size, local_rank, local_size = (_number(name) for name in names)
        if rank is None or size is None or size == 1 or _is_inherited(launcher):
            continue
        if rank >= size:
            raise UserError(f"{names[0]} is {rank}, but {names[1]} is {size}; ranks count from 0")
        first = rank - (local_rank or 0)
        return RankEnv(
            launcher,
            rank,
            size,
            local_rank or 0,
            tuple(range(first, first + local_size)) if local_size else (),
            os.environ.get("MASTER_ADDR") or (_first_slurm_host() if launcher == "srun" else None),
            _number("MASTER_PORT"),
            os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )
    return None


def _is_inherited(launcher: str) -> bool:
    """Whether the launcher's variables are set although it did not start this process as a rank."""
    if launcher == "srun":
        return "SLURM_PTY_PORT" in os.environ  # An interactive shell is its step's first task.
    # srun may set PMI's variables itself. Its SLURM_ variables then hold the rest.
    pmi, slurm = ([os.environ.get(name) for name in _VARIABLES[each][:2]] for each in ("mpiexec", "srun"))
    return launcher == "mpiexec" and pmi == slurm and "MPI_LOCALRANKID" not in os.environ


def _number(name: str) -> int | None:
    text = os.environ.get(name, "") if name else ""
    if text and not text.isdecimal():
        raise UserError(f"the variable {name} must be a whole number, not `{text}`")
    return int(text) if text else None


def _first_slurm_host() -> str | None:
    """`gpu[03-05,09],cpu1` -> `gpu03`"""
    first = _FIRST_HOST.match(os.environ.get("SLURM_STEP_NODELIST", ""))
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", first[0]) if first else None
