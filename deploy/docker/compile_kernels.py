"""Populate Numba's cache during the image build by running a training job and a detection."""

from pathlib import Path
from tempfile import TemporaryDirectory

from coteach3d.cli.local_service import run_local_service
from coteach3d.client import Client
from coteach3d.core.io.datasets.reader import write_dataset
from coteach3d.core.simulation import scanner


def warm_kernel_cache(directory: Path) -> None:
    dataset_path = directory / "plants"
    write_dataset(dataset_path, scanner.simulate_scans(2, 0, scanner.CLASSES, ["plant"], "depth"))
    with run_local_service(directory) as service, Client(service.url, progress=False) as client:
        job = client.learn(dataset_path, ["plant"], steps=2, settings={"batch_size": 2}).wait()
        client.detect(dataset_path / "00000.npy", version=job.version)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        warm_kernel_cache(Path(temporary_directory))
