"""A job's phase and steps, in the command line's output and in the progress bar."""

import pytest

from coteach3d.cli.output import tables
from coteach3d.client import Job
from coteach3d.client.progress import show_job_progress


def make_job(status, phase, step):
    return Job.model_construct(
        id="abc",
        kind="incremental",
        status=status,
        phase=phase,
        classes=["plant"],
        step=step,
        steps=12,
        progress=step / 12,
        losses={"total": 2.5},
        eta_seconds=61,
        version=None,
        created_at=None,
        finished_at=None,
    )


@pytest.mark.parametrize(
    ("status", "phase", "step", "expected_status", "expected_cell"),
    [
        ("queued", None, 0, "queued", "queued"),
        ("running", "labelling", 0, "running (labelling)", "running (labelling)"),
        ("running", "training", 3, "running (training) at step 3 of 12", "running (training) 25%"),
        ("running", "gating", 12, "running (gating)", "running (gating)"),
        ("running", None, 3, "running at step 3 of 12", "running 25%"),
    ],
)
def test_job_output_shows_phase(capsys, status, phase, step, expected_status, expected_cell):
    job = make_job(status, phase, step)
    tables.print_job_status(job)
    assert capsys.readouterr().out == f"Job abc (incremental): {expected_status}\n"
    tables.print_jobs([job])
    assert capsys.readouterr().out.endswith(f" {expected_cell}\n")


@pytest.mark.parametrize(
    ("phase", "expected_text"),
    [
        ("training", "training, 3/12, loss 2.50, 0:01:01 left"),
        ("gating", "gating"),
        (None, "running, 3/12, loss 2.50, 0:01:01 left"),
    ],
)
def test_progress_bar_shows_phase(capsys, monkeypatch, phase, expected_text):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    with show_job_progress(make_job("queued", None, 0), enabled=True) as update_progress:
        update_progress(make_job("running", phase, 3))
    output = capsys.readouterr().err
    assert expected_text in output
    assert ("3/12" in output) == ("3/12" in expected_text)
