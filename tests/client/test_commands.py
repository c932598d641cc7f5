"""The commands, run in this process against a real service."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

from coteach3d.cli.local_service import CLI_COMMAND, find_free_port
from coteach3d.cli.main import main
from coteach3d.core.visualization.plot import DEFAULT_COLOUR

CONTROL_CHARACTER_NAME = "[bold]:bed: \x1b[2J\u202e.npy"


@pytest.fixture
def run_cli(client, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run_main(*arguments, exit_code=0):
        monkeypatch.setattr(sys, "argv", ["coteach3d", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        assert exit_info.value.code == exit_code, stdout + stderr
        documents = list(map(json.loads, stdout.splitlines())) if "--json" in arguments else None
        return SimpleNamespace(stdout=stdout, stderr=stderr, json=documents)

    return run_main


def test_help_imports_no_heavy_modules():
    command = [sys.executable, "-X", "importtime", *CLI_COMMAND[1:], "learn", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & {"torch", "numpy", "httpx", "fastapi", "sqlalchemy"}


def test_detect_on_directory_imports_no_heavy_modules(client, train_dataset):
    command = [sys.executable, "-X", "importtime", *CLI_COMMAND[1:], "detect", train_dataset]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "00003.npy" in process.stdout
    assert not re.search(r"\| +(torch|numpy|scipy)$", process.stderr, re.MULTILINE)


def test_detect_prints_and_draws_one_scan(run_cli, client, bedroom_scan):
    assert run_cli("detect", bedroom_scan, "--json").json == [client.detect(bedroom_scan).as_json()]
    assert "\nbed " in run_cli("detect", bedroom_scan, "--picture", "boxes.png").stdout
    colour_errors = np.abs(imread("boxes.png")[..., :3] - to_rgb(DEFAULT_COLOUR)).max(axis=-1)
    assert np.count_nonzero(colour_errors < 0.02) > 500, "no box was drawn"
    assert "finds 0 boxes" in run_cli("detect", bedroom_scan, "--min-score", 1).stdout


def test_detect_continues_after_bad_scan_and_escapes_names(run_cli, bedroom_scan, tmp_path):
    (tmp_path / "scans" / "upstairs").mkdir(parents=True)
    for file_name in ("upstairs/a.npy", CONTROL_CHARACTER_NAME, os.fsdecode(b"caf\xe9.npy")):
        shutil.copy(bedroom_scan, tmp_path / "scans" / file_name)
    for file_name in ("\x1b[2Jbroken.ply", "README.txt", "a.json"):
        (tmp_path / "scans" / file_name).write_text("not a scan")
    result = run_cli("detect", "scans", exit_code=1)
    assert r"scans/[bold]:bed: \x1b[2J\u202e.npy" in result.stdout
    assert result.stdout.count(" bed") == 3
    assert result.stderr.count("error:") == result.stderr.count(r"scans/\x1b[2Jbroken.ply") == 1
    assert "\x1b" not in result.stdout + result.stderr
    documents = run_cli("detect", "scans", "--format", "npy", "--json").json
    assert {document["file"] for document in documents} > {
        f"scans/{CONTROL_CHARACTER_NAME}",
        "scans/upstairs/a.npy",
    }
    assert run_cli("detect", "scans", "--unit", "yard", exit_code=1).stderr.count("error:") == 1


@pytest.mark.slow
@pytest.mark.parametrize("label_format", ["coteach3d", "labelcloud", "sustechpoints", "kitti"])
def test_detect_writes_detections_as_dataset(run_cli, client, train_dataset, label_format):
    documents = run_cli(
        "detect", train_dataset, "--labels", "out", "--label-format", label_format, "--json"
    ).json
    labels = [box["label"] for document in documents for box in document["boxes"]]
    report = client.check("out", labels[0], base=True)
    assert (report.ok, report.scans) == (True, 4)
    assert {summary.name: summary.boxes for summary in report.classes} == Counter(labels)
    assert (
        "already exists" in run_cli("detect", train_dataset, "--labels", "out", exit_code=1).stderr
    )


def test_detect_rejects_duplicate_output_names(run_cli, train_dataset):
    shutil.copytree(train_dataset, "again")
    assert (
        "same name"
        in run_cli("detect", train_dataset, "again", "--picture", "pictures", exit_code=1).stderr
    )


def test_inspect_and_dry_run_print_same_report(run_cli, train_dataset):
    report_text = run_cli("inspect", train_dataset, "--classes", "plant").stdout
    assert re.search(r"points in 4 scans.*\nplant +yes +\d+ +4 ", report_text, re.DOTALL)
    dry_run_text = run_cli("learn", train_dataset, "--classes", "plant", "--dry-run").stdout
    assert dry_run_text == f"{report_text}It is fit to train on. No job was made.\n"


def test_version_commands_export_activate_and_delete(run_cli, second_version, bedroom_scan):
    run_cli("export", "plants.safetensors", "--version", second_version)
    assert "\nbed " in run_cli("detect", bedroom_scan, "--model", "plants.safetensors").stdout
    imported_version = run_cli("import", "plants.safetensors", "--json").json[0]["version"]
    assert "\nbed " in run_cli("models", imported_version).stdout

    assert run_cli("activate", imported_version, "--reason", "[red]a trial", "--json").json == [
        {"active": imported_version}
    ]
    assert [str(imported_version), "active"] in [
        row.split()[:2] for row in run_cli("models").stdout.splitlines()
    ]
    assert "is active, not 1" in run_cli("rollback", "--expected-active", 1, exit_code=1).stderr
    assert run_cli("rollback").stdout == "Version 1 is active again.\n"
    assert "[red]a trial" in run_cli("history").stdout

    assert "--yes" in run_cli("delete", "version", imported_version, exit_code=1).stderr
    run_cli("delete", "version", imported_version, "--yes")
    assert (
        "deleted. `coteach3d models` lists"
        in run_cli("models", imported_version, exit_code=1).stderr
    )


def test_job_commands_submit_cancel_and_list(run_cli, train_dataset):
    arguments = ("--classes", "plant", "--init", 1, "--no-wait", "--json")
    (job,) = run_cli("train", train_dataset, *arguments).json
    assert "cancelled" in run_cli("cancel", job["id"][:12]).stdout
    assert (
        run_cli("jobs", job["id"], "--wait", "--json", exit_code=4).json[0]["status"] == "cancelled"
    )
    assert f"{job['id'][:12]}  train plant" in run_cli("jobs", "--status", "cancelled").stdout
    assert len(run_cli("jobs", "--limit", 1, "--json").json[0]) == 1
    hash_prefix = job["dataset"][:12]
    assert hash_prefix in run_cli("datasets").stdout
    (deletion,) = run_cli("delete", "dataset", hash_prefix, "-y", "--json").json
    deletion.pop("remaining_check_sets", None)  # present if an earlier test trained on the dataset
    assert deletion == {"deleted": job["dataset"]}
    assert hash_prefix not in run_cli("datasets").stdout


@pytest.mark.slow
def test_exit_codes_report_dry_run_and_unpromoted_version(run_cli, train_dataset, increment_job):
    assert (
        "fit to train on"
        in run_cli("learn", train_dataset, "--classes", "plant", "--dry-run").stdout
    )
    assert (
        "unicorn"
        in run_cli("train", train_dataset, "--classes", "unicorn", "--dry-run", exit_code=1).stderr
    )
    assert "not learnt" in run_cli("models", increment_job.version).stdout
    assert "kept inactive" in run_cli("jobs", increment_job.id).stdout
    assert (
        "coteach3d activate"
        in run_cli("retire", "bed", "--parent", increment_job.version, exit_code=3).stderr
    )


@pytest.mark.slow
def test_sigint_stops_waiting_and_leaves_job_running(client, train_dataset):
    command = [*CLI_COMMAND, "learn", train_dataset, "--classes", "plant", "--steps", "100000"]
    # A shell starts background commands with Ctrl-C ignored, and their children inherit that.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint
    ) as process:
        job_id = next(line for line in process.stderr if line.startswith("Waiting")).split()[-1]
        process.send_signal(signal.SIGINT)
        assert f"coteach3d cancel {job_id}" in process.stderr.read()
    assert (process.returncode, client.job(job_id).ended) == (130, False)


def test_exit_codes_report_access_error_and_outage(run_cli, detect_key):
    assert "admin key" in run_cli("models", "--key", detect_key, exit_code=5).stderr
    assert "COTEACH3D_KEY" in run_cli("models", "--key", "", exit_code=5).stderr
    assert (
        "coteach3d serve"
        in run_cli("models", "--url", f"127.0.0.1:{find_free_port()}", exit_code=6).stderr
    )
    assert "not an address" in run_cli("models", "--url", "ftp://", exit_code=1).stderr
    run_cli("jobs", "--wait", exit_code=2)


@pytest.mark.slow
def test_progress_bar_goes_to_terminal_and_result_to_pipe(client, train_dataset):
    master_fd, slave_fd = pty.openpty()
    command = [*CLI_COMMAND, "evaluate", train_dataset]
    terminal_output = b""
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=slave_fd, env=environment
    ) as process:
        os.close(slave_fd)
        # Reading a pseudo-terminal raises EIO at the end of the output.
        with os.fdopen(master_fd, "rb", buffering=0) as terminal, suppress(OSError):
            while chunk := terminal.read(4096):
                terminal_output += chunk
        piped_output = process.stdout.read().decode()
    assert b"Scoring" in terminal_output
    assert b"100%" in terminal_output
    assert "Mean, on 4 scans" in piped_output
    assert "\x1b" not in piped_output
