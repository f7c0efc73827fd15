"""Sums a user's gradients over the ranks of a sequence split."""

from collections.abc import Mapping

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from trainkit.config.distributed import ShardingConfig
from trainkit.errors import UserError
from trainkit.parallel.line import ActivationComm
from trainkit.parallel.wire import DataParallelComm


class SequenceGradients:
    def __init__(self) -> None:
        self._versions = WeakTensorKeyDictionary()

    def add_up(self, gradients: Mapping[str, Tensor], line: ActivationComm, last: bool | None) -> None:
        """In place. `last` is None where the caller has not said whether more micro-batches follow."""
        if not line.all_say(repr([(name, each.shape, each.dtype) for name, each in gradients.items()])):
            raise UserError("the ranks passed gradients of different names or shapes")
        if last is None and (stale := [name for name, each in gradients.items() if self._holds_a_sum(each)]):
            raise UserError(
                f"the gradient of {stale[0]} still holds an earlier sum, which would count once for each"
                " rank; where gradients accumulate, pass last=False, and last=True after the last micro-batch"
            )
        dp_comm = DataParallelComm(ShardingConfig(), line.meter)
        distinct = list(dict.fromkeys(gradients.values()))  # A tied weight's may come under two names.
        (dp_comm.sum_so_far if last is False else dp_comm.all_reduce_each)(distinct, line.group)
        for each in distinct:
            self._versions[each] = each._version

    def _holds_a_sum(self, gradient: Tensor) -> bool:
        """Zeroing it and filling it anew would have been two changes."""
        return gradient in self._versions and gradient._version - self._versions[gradient] < 2
