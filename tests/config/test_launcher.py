import pytest

from trainkit.config.launcher import RankEnv, rank_env
from trainkit.errors import UserError

SRUN = {
    "SLURM_PROCID": 5,
    "SLURM_STEP_NUM_TASKS": 8,
    "SLURM_LOCALID": 1,
    "SLURM_STEP_NODELIST": "gpu[03-05,09],cpu1",
}
TORCHRUN = {
    "RANK": 3,
    "WORLD_SIZE": 4,
    "LOCAL_RANK": 1,
    "LOCAL_WORLD_SIZE": 2,
    "MASTER_ADDR": "a",
    "MASTER_PORT": 9,
}


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (SRUN, RankEnv("srun", 5, 8, 1, host="gpu03")),
        (SRUN | TORCHRUN, RankEnv("torchrun", 3, 4, 1, (2, 3), "a", 9)),
        ({"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 2}, RankEnv("mpirun", 1, 2, 0)),
        ({"PMI_RANK": 2, "PMI_SIZE": 3, "MPI_LOCALRANKID": 2}, RankEnv("mpiexec", 2, 3, 2)),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 8}, None),
        (SRUN | {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1}, None),
    ],
    ids=["srun", "torchrun in srun", "Open MPI", "MPICH", "a batch script", "one task"],
)
def test_each_launcher_s_variables_are_read(monkeypatch, variables, place):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert rank_env() == place


def test_a_rank_beyond_the_size_is_refused(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="ranks count from 0"):
        rank_env()
