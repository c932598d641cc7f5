"""The activation history: the active version, activation and rollback."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from coteach3d.core.errors import ConflictError, ErrorCode
from coteach3d.core.registry.db.schema import Activation, Version

_LATEST_ACTIVATION_QUERY = select(Activation).order_by(Activation.id.desc()).limit(1)


def get_latest_activation(db: Session) -> Activation:
    return db.scalars(_LATEST_ACTIVATION_QUERY).one()


def get_active_version(db: Session) -> Version:
    return get_latest_activation(db).model


def get_rollback_target(db: Session) -> Activation | None:
    """Return the activation whose version a rollback would restore, skipping deleted versions."""
    latest_activation = get_latest_activation(db)
    activation = latest_activation
    while activation.returns_to:
        activation = db.get_one(Activation, activation.returns_to)
        if activation.model.file and activation.model is not latest_activation.model:
            return activation
    return None


def require_active_version(db: Session, expected_version: int | None) -> None:
    """Raise ConflictError unless `expected_version` is None or the active version's number."""
    if (
        expected_version is not None
        and (actual_version := get_latest_activation(db).version) != expected_version
    ):
        raise ConflictError(
            f"version {actual_version} is active, not {expected_version}",
            remedy="Get the active version from GET /models before retrying.",
            code=ErrorCode.ACTIVE_VERSION_CHANGED,
        )


def activate_version(db: Session, version: Version, reason: str) -> None:
    """Append an activation of `version` to the history, unless it is already active."""
    latest_activation = db.scalar(_LATEST_ACTIVATION_QUERY)
    if latest_activation is None or latest_activation.model is not version:
        db.add(
            Activation(
                model=version, returns_to=latest_activation and latest_activation.id, reason=reason
            )
        )


def roll_back_version(db: Session, note: str | None = None) -> Version:
    """Activate and return the rollback target. `note` is appended to the recorded reason."""
    latest_activation = get_latest_activation(db)
    rollback_target = get_rollback_target(db)
    if rollback_target is None:
        raise ConflictError(
            f"there is no earlier version to roll back to from version {latest_activation.version}",
            remedy="Activate a version with POST /models/{version}/activate.",
            code=ErrorCode.NO_ROLLBACK_TARGET,
        )
    reason = f"rolled back from version {latest_activation.version}" + (f": {note}" if note else "")
    db.add(
        Activation(
            model=rollback_target.model, returns_to=rollback_target.returns_to, reason=reason
        )
    )
    return rollback_target.model
