"""Check sets: the labelled scans on which the gate evaluates a version and its descendants."""

from sqlalchemy.orm import Session

from coteach3d.core.registry import versions
from coteach3d.core.registry.db.schema import CheckSet, Version

KEY_TEMPLATE = "checks/{}.safetensors"


def list_retained_check_sets(version: Version) -> list[CheckSet]:
    """Return the check sets of `version` that have not been deleted."""
    return [check_set for check_set in version.check_sets if check_set.deleted_at is None]


def find_uncovered_classes(db: Session, version: Version) -> list[str]:
    """Return the classes of `version` that have no box in any check set of its lineage."""
    covered_classes: set[str] = set()
    inherited_classes = set(version.classes)
    for ancestor in versions.get_lineage(db, version):
        inherited_classes &= set(ancestor.classes)
        for check_set in list_retained_check_sets(ancestor):
            covered_classes |= {name for name in inherited_classes if check_set.boxes.get(name)}
    return [name for name in version.classes if name not in covered_classes]
