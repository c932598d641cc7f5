"""Subprocess helpers for the deployment tests."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]


class CommandError(Exception):
    """A command exited with a non-zero status. The message is the end of its output."""


def run_command(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if result.returncode:
        raise CommandError(f"{result.stdout[-3000:]}{result.stderr[-6000:]}")
    return result.stdout


@contextmanager
def run_in_background(log_path, *command):
    with (
        log_path.open("wb") as log_file,
        subprocess.Popen(list(map(str, command)), stdout=log_file, stderr=log_file) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
