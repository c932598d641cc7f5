import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def golden_directory(tmp_path_factory):
    """The directory of the files that commit e42b367 wrote. Copy a registry before opening it."""
    directory = tmp_path_factory.mktemp("e42b367")
    with tarfile.open(Path(__file__).parent / "e42b367/stored.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory
