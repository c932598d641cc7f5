import pytest
from sqlalchemy import select

from coteach3d.core.errors import ConflictError
from coteach3d.core.registry import activations, versions
from coteach3d.core.registry.db.schema import Activation
from coteach3d.core.schemas.jobs import JobKind


def test_add_starter_ignores_a_nonempty_registry(harness):
    versions.add_starter(harness.registry, b"a newer starter", {})
    assert harness.stored_versions == [1]
    assert (
        versions.read_model_file(
            harness.registry.store, harness.run_transaction(activations.get_active_version)
        )
        == harness.STARTER_FILE
    )


def test_repeated_rollback_traverses_the_history(harness):
    harness.run_job()
    harness.run_job()
    harness.activate_version(1)
    harness.activate_version(1)
    assert [harness.roll_back_version() for _ in range(3)] == [3, 2, 1]
    with pytest.raises(ConflictError, match="no earlier version to roll back to"):
        harness.roll_back_version()
    history = harness.run_transaction(
        lambda db: db.scalars(select(Activation.version).order_by(Activation.id)).all()
    )
    assert history == [1, 2, 3, 1, 3, 2, 1]
    assert harness.run_job().version == 4


@pytest.mark.parametrize(
    ("promote", "failure_reasons", "expected_reason"),
    [
        ("auto", [], "activated: it passed the gate"),
        ("auto", ["a", "b"], "kept inactive: it failed the gate: a; b"),
        ("always", ["a"], "activated: promote=always; it failed the gate: a"),
        ("never", [], "kept inactive: promote=never; it passed the gate"),
    ],
)
def test_promotion_reason_reports_the_gate_outcome(
    harness, promote, failure_reasons, expected_reason
):
    job = harness.run_job(promote, failure_reasons=failure_reasons)
    assert job.reason == expected_reason
    assert job.promoted == (harness.active_version == 2) == expected_reason.startswith("activated")


def test_auto_promotion_is_blocked_by_a_reverted_activation(harness):
    harness.run_job("never")
    harness.submit_job("piano")
    lease = harness.claim_job()
    harness.activate_version(2)
    harness.roll_back_version()
    assert "changed while the job ran" in harness.publish_version(lease).reason
    assert harness.active_version == 1


def test_auto_promotion_is_blocked_by_an_inactive_parent(harness):
    harness.run_job()
    assert "version 1, is not active" in harness.run_job(parent=1).reason
    assert harness.active_version == 2


def test_base_is_promoted_only_over_the_starter_and_if_the_gate_passes(harness):
    assert (
        "did not learn plant"
        in harness.run_job(kind=JobKind.BASE, failure_reasons=["did not learn plant"]).reason
    )
    assert harness.run_job(kind=JobKind.BASE).promoted
    assert "would replace" in harness.run_job(kind=JobKind.BASE).reason
    assert harness.active_version == 3


def test_base_does_not_replace_an_imported_version(harness):
    harness.activate_version(
        versions.add_imported_version(harness.registry, b"imported", {"classes": []}).version
    )
    assert "would replace" in harness.run_job(kind=JobKind.BASE).reason
