"""Metered collectives and point-to-point transfers of activations between the ranks of one group."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from trainkit.comm import Meter
from trainkit.seeds import derive_seed


@dataclass
class Transfer:
    """Point-to-point operations in flight. It keeps the tensors that are being sent alive."""

    received: Mapping[int, Tensor]
    _operations: list[distributed.P2POp]
    _pending: list[Any]
    _meter: Meter

    def wait(self) -> Mapping[int, Tensor]:
        with self._meter.waiting():
            while self._pending:
                self._pending.pop().wait()
        self._operations.clear()
        return self.received


class ActivationComm:
    """Ranks are numbered within `group`. Without one, this rank is alone."""

    def __init__(self, group: Any, meter: Meter, device: torch.device) -> None:
        self.group = group
        self.meter = meter
        self.rank: int = group.rank() if group else 0
        self.size: int = group.size() if group else 1
        self._device = device
        # NCCL connects a group at its first call, which needs all ranks. `send_recv` may involve only some.
        self.numbers(0)

    def numbers(self, local: int) -> list[int]:
        """All-gathers one integer from each rank."""
        numbers = torch.zeros(self.size, dtype=torch.int64, device=self._device)
        numbers[self.rank] = local
        if self.size > 1:
            with self.meter.waiting():
                distributed.all_reduce(numbers, group=self.group)
        return numbers.tolist()

    def all_reduce(self, local: Tensor) -> Tensor:
        total = local.clone()
        self.meter.bytes_sent += local.nbytes * (2 - 2 / self.size)
        with self.meter.waiting():
            distributed.all_reduce(total, group=self.group)
        return total

    def all_agree_on(self, text: str) -> bool:
        return len(set(self.numbers(derive_seed(text)))) == 1

    def send_recv(
        self, sent: Mapping[int, Tensor], received: Mapping[int, Tensor], *, wait: bool
    ) -> Transfer:
        """Starts to send to some ranks, and to fill `received` from some. Empty tensors are skipped."""
        operations = [
            distributed.P2POp(operation, tensor.contiguous(), group=self.group, group_peer=peer)
            for operation, tensors in ((distributed.isend, sent), (distributed.irecv, received))
            for peer, tensor in tensors.items()
            if tensor.numel()
        ]
        self.meter.bytes_sent += sum(each.nbytes for each in sent.values())
        pending = distributed.batch_isend_irecv(operations) if operations else []
        transfer = Transfer(received, operations, pending, self.meter)
        if wait:
            transfer.wait()
        return transfer

    def all_to_all(self, rows: Tensor, sent: Mapping[int, int], received: Mapping[int, int]) -> Tensor:
        """An all-to-all among some ranks, with a gradient. Both mappings count rows, in their order."""
        return _AllToAll.apply(rows, self, sent, received)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        if self.rank == source:
            self.meter.bytes_sent += tensor.nbytes * (self.size - 1)
        with self.meter.waiting():
            distributed.broadcast(tensor, group=self.group, group_src=source)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, rows: Tensor, comm: ActivationComm, sent: Mapping[int, int], received: Mapping[int, int]
    ) -> Tensor:
        context.backward_arguments = comm, received, sent
        result = rows.new_empty(sum(received.values()), *rows.shape[1:])
        outgoing = dict(zip(sent, rows.split(list(sent.values())), strict=True))
        incoming = dict(zip(received, result.split(list(received.values())), strict=True))
        incoming.pop(comm.rank).copy_(outgoing.pop(comm.rank))
        comm.send_recv(outgoing, incoming, wait=True)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *context.backward_arguments), None, None, None
