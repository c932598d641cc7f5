"""Upgrades of the manifests that earlier releases stored, in model files and in the registry.

Stored data is never rewritten: each read applies UPGRADES in order. An upgrade returns a manifest
that does not need it unchanged. It must not depend on the current presets, which may change.
"""

from collections.abc import Callable
from typing import Any

type StoredManifest = dict[str, Any]

# For each detector: a config field that no resolution scales, and its value in `paper`.
PAPER_PRESET_SIGNATURES = {
    "votenet": ("seed_width", 256),
    "3detr": ("decoder_layers", 8),
    "3detr-m": ("decoder_layers", 8),
    "cagroup3d": ("width", 64),
}


def add_preset(manifest: StoredManifest) -> StoredManifest:
    """Set `preset` in a manifest that has none, as commit e42b367 wrote them."""
    if "preset" in manifest:
        return manifest
    architecture = manifest["architecture"]
    if (detector_name := architecture["detector"]) not in PAPER_PRESET_SIGNATURES:
        raise ValueError(
            f"unknown detector {detector_name!r}; expected one of {list(PAPER_PRESET_SIGNATURES)}"
        )
    field_name, paper_value = PAPER_PRESET_SIGNATURES[detector_name]
    is_paper = architecture["config"][field_name] == paper_value
    return manifest | {"preset": "paper" if is_paper else "small"}


def add_normalise_heading(manifest: StoredManifest) -> StoredManifest:
    """Set `preprocessing.normalise_heading` in a manifest that has none.

    Such a model was trained in the sensor's heading. Only one whose single head was trained at
    every heading, as the starter's was, is as accurate in any other.
    """
    preprocessing = manifest["preprocessing"]
    if "normalise_heading" in preprocessing:
        return manifest
    rotation_degrees = manifest["settings"].get("augmentation", {}).get("rotation_degrees")
    has_one_head = len(manifest["architecture"]["config"]["heads"]) == 1
    is_enabled = rotation_degrees == 180 and has_one_head and not preprocessing.get("range")
    return manifest | {"preprocessing": preprocessing | {"normalise_heading": is_enabled}}


UPGRADES: tuple[Callable[[StoredManifest], StoredManifest], ...] = (
    add_preset,
    add_normalise_heading,
)


def upgrade_manifest(manifest: StoredManifest) -> StoredManifest:
    """Return `manifest` as this release would have written it."""
    for upgrade in UPGRADES:
        manifest = upgrade(manifest)
    return manifest
