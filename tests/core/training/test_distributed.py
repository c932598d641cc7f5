"""Data-parallel training with two real processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from coteach3d.core.data.scene_builder import load_scenes
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.training.config import TrainingConfig
from coteach3d.core.training.distributed import DistributedContext
from coteach3d.core.training.trainer import Trainer
from support.models import load_starter_model

METHODS = ("branch", "sdcot++", "freeze")


class UnsynchronisedContext(DistributedContext):
    """Trains on one rank's shard, without communication between ranks."""

    def wrap_ddp(self, module, device):
        return module

    def all_reduce_mean(self, values):
        return values / self.world_size


def train_with_each_method(context):
    """Return the losses and the final parameters of each of METHODS."""
    parent = load_starter_model()
    scans = simulate_scans(4, 0, parent.class_names, ["plant"])
    train_set, summary = load_scenes(scans, ["plant"], parent.preprocessing)
    results = {}
    for method in METHODS:
        config = TrainingConfig(method=method, steps=2, batch_size=3, rehearsal_share=0)
        trainer = Trainer(parent, summary.classes, train_set, config, distributed_context=context)
        results[method] = {
            "losses": [report.losses["total"] for report in trainer.run_steps()],
            "parameters": dict(trainer.model.detector.named_parameters()),
        }
    return results


def has_equal_parameters(results_by_rank, method):
    first_parameters, second_parameters = (
        results[method]["parameters"] for results in results_by_rank
    )
    return all(
        torch.equal(first_parameters[name], second_parameters[name]) for name in first_parameters
    )


@pytest.mark.parametrize(("world_size", "batch_size"), [(1, 8), (2, 8), (3, 8), (4, 2)])
def test_batch_shards_weight_scans_equally(world_size, batch_size):
    scan_weights = torch.zeros(batch_size)
    for rank in range(world_size):
        context = DistributedContext(rank, world_size, None)
        shard_weights = scan_weights[context.get_batch_shard(batch_size)]
        shard_weights += context.get_loss_weight(batch_size) / len(shard_weights) / world_size
    assert torch.allclose(scan_weights, torch.full([batch_size], 1 / batch_size))


def test_ddp_ranks_end_with_equal_parameters(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    commands = ([sys.executable, __file__, str(rank), tmp_path] for rank in range(2))
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    unsynchronised_results = [
        train_with_each_method(UnsynchronisedContext(rank, 2, None)) for rank in range(2)
    ]
    assert [process.wait(600) for process in processes] == [0, 0]
    ddp_results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]

    for method in METHODS:
        assert has_equal_parameters(ddp_results, method)
        assert not has_equal_parameters(unsynchronised_results, method)
        expected_loss = sum(results[method]["losses"][0] for results in unsynchronised_results)
        assert ddp_results[0][method]["losses"][0] == pytest.approx(expected_loss, rel=1e-3)


if __name__ == "__main__":
    process_rank = int(sys.argv[1])
    output_directory = Path(sys.argv[2])
    torch.save(
        train_with_each_method(DistributedContext(process_rank, 2, output_directory)),
        output_directory / f"{process_rank}.pt",
    )
