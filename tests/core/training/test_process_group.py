import socket
from datetime import timedelta

import pytest
from torch.distributed import destroy_process_group, distributed_c10d

from coteach3d.core.training import distributed


def test_file_store_uses_group_timeout(tmp_path, monkeypatch):
    timeout = timedelta(seconds=1)
    monkeypatch.setattr(distributed, "GROUP_TIMEOUT", timeout)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    distributed.DistributedContext(0, 1, tmp_path).join_group("gloo")
    try:
        store = distributed_c10d._get_default_store()
        assert store.timeout == timeout
        with pytest.raises(RuntimeError, match="Timeout waiting for key"):
            store.get("late-rank")
    finally:
        destroy_process_group()
