"""Single-machine data-parallel training with DistributedDataParallel (DDP)."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
from torch import Tensor, distributed, nn

from coteach3d.core.ops.devices import choose_device

GROUP_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True, slots=True)
class DistributedContext:
    rank: int
    world_size: int
    rendezvous_directory: Path  # writable by every rank

    @property
    def is_main_process(self) -> bool:
        """True for the rank that reports progress, writes checkpoints and publishes."""
        return self.rank == 0

    def select_device(self, device_name: str) -> torch.device:
        """Return this rank's device. Ranks use consecutive GPUs, starting at `device_name`."""
        first_device = choose_device(device_name, probe=self.world_size == 1)
        if self.world_size == 1 or first_device.type != "cuda":
            return first_device
        device = choose_device(f"cuda:{(first_device.index or 0) + self.rank}")
        torch.cuda.set_device(device)
        return device

    def get_batch_shard(self, batch_size: int) -> slice:
        """Return this rank's slice of a batch, strided so that it covers every data source.

        A rank at or above `batch_size` repeats another rank's scan, with loss weight 0.
        """
        return slice(self.rank % batch_size, None, self.world_size)

    def get_loss_weight(self, batch_size: int) -> float:
        """Return this rank's loss weight, so that the mean over ranks weights scans equally."""
        shard_size = len(range(self.rank, batch_size, self.world_size))
        return shard_size * self.world_size / batch_size

    def join_group(self, backend: str) -> None:
        """Create the default process group. A wait for another rank fails after GROUP_TIMEOUT."""
        store = distributed.FileStore(str(self.rendezvous_directory / "members"), self.world_size)
        store.set_timeout(GROUP_TIMEOUT)  # init_process_group sets it only on a store of its own
        distributed.init_process_group(
            backend, timeout=GROUP_TIMEOUT, store=store, rank=self.rank, world_size=self.world_size
        )

    def wrap_ddp(self, module: nn.Module, device: torch.device) -> nn.Module:
        """Wrap `module` to average gradients over ranks. Blocks until every rank has joined."""
        if self.world_size == 1:
            return module
        loopback_interface = socket.if_indextoname(1)  # Gloo and NCCL have no authentication
        for backend in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{backend}_SOCKET_IFNAME", loopback_interface)
        if device.type == "cpu":
            torch.set_num_threads(max(torch.get_num_threads() // self.world_size, 1))
        if not distributed.is_initialized():
            self.join_group("nccl" if device.type == "cuda" else "gloo")
        return nn.parallel.DistributedDataParallel(module)

    def all_reduce_mean(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            values = values / self.world_size
            distributed.all_reduce(values)
        return values


SINGLE_PROCESS = DistributedContext(0, 1, Path())
