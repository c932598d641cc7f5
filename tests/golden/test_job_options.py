"""Commit e42b367 stored the options of every job type in each job. They parse to one type."""

import shutil

import pytest
from sqlalchemy import select

from coteach3d.core.jobs.options import (
    EvaluationOptions,
    IncrementOptions,
    RetirementOptions,
    TrainBaseOptions,
    parse_job_options,
)
from coteach3d.core.registry.db.schema import Job
from coteach3d.core.registry.registry import Registry
from coteach3d.core.settings import Settings


@pytest.fixture
def stored_jobs(golden_directory, tmp_path):
    shutil.copy(golden_directory / "data/registry.sqlite", tmp_path)
    registry = Registry(Settings(data_dir=tmp_path))
    with registry.read_transaction() as db:
        yield db.scalars(select(Job).order_by(Job.position)).all()
    registry.engine.dispose()


def test_parse_job_options_selects_the_type_of_each_stored_job(stored_jobs):
    assert [type(parse_job_options(job)) for job in stored_jobs] == [
        IncrementOptions,
        IncrementOptions,
        EvaluationOptions,
        RetirementOptions,
        IncrementOptions,
        IncrementOptions,
    ]


def test_parse_job_options_keeps_each_stored_value_of_its_type(stored_jobs):
    for job in stored_jobs:
        values = parse_job_options(job).model_dump(mode="json")
        assert values == {option_name: job.options[option_name] for option_name in values}
    _, weak_increment_options, _, retirement_options, *_ = map(parse_job_options, stored_jobs)
    assert (weak_increment_options.supervision, weak_increment_options.promote) == ("2d", "always")
    assert retirement_options == RetirementOptions(promote="never", retire=["sofa"])


def test_parse_job_options_reads_the_same_keys_for_a_base(stored_jobs):
    base_values = {"detector": "3detr", "preset": "paper", "from_starter": True}
    job = Job(kind="base", options=stored_jobs[-1].options | base_values)
    options = parse_job_options(job)
    assert type(options) is TrainBaseOptions
    assert options.model_dump(include=set(base_values)) == base_values
    assert (options.promote, options.recipe.steps) == ("always", 60)
