"""Makes the process groups of ZeRO's shards and of their replicas."""

from collections.abc import Sequence

from torch import distributed

from trainkit.comm import Meter
from trainkit.errors import UserError
from trainkit.parallel.full_matrices import Axis, by_rows
from trainkit.parallel.group.init import new_subgroup
from trainkit.parallel.state import DataGroup


def join_data_group(holders: Sequence[Sequence[int]], shards: int, meter: Meter) -> DataGroup:
    """This rank's, among the job's groups of `holders`. Every rank must call it."""
    size, axes = len(holders[0]), {}
    if size % shards:
        raise UserError(f"shard_size ({shards}) must divide the number of ranks ({size})")
    if shards > 1:
        groups = [each[first : first + shards] for each in holders for first in range(0, size, shards)]
        axes["shards"] = Axis.of(new_subgroup(groups), meter, by_rows)
    if size > shards:
        groups = [each[first::shards] for each in holders for first in range(shards)]
        group = new_subgroup(groups) if len(groups) > 1 else distributed.group.WORLD
        axes["replicas"] = Axis.of(group, meter)
    return DataGroup(**axes)
