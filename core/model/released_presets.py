"""The detector config of every preset that any release has had, oldest first.

Model files with these weight shapes must stay usable, so entries are never changed or removed.
Append an entry when a preset changes; a test fails until then.
"""

from typing import Any

from coteach3d.core.schemas.choices import DetectorName, Preset


def _make_level(centers: int, radius: float, neighbours: int, *widths: int) -> dict[str, Any]:
    return {"centers": centers, "radius": radius, "neighbours": neighbours, "widths": widths}


_VOTENET_SMALL = {
    "levels": (
        _make_level(1024, 0.2, 16, 32, 64),
        _make_level(512, 0.4, 16, 64, 128),
        _make_level(128, 0.8, 16, 128, 128),
        _make_level(64, 1.2, 16, 128, 128),
    ),
    "seed_width": 128,
    "vote_width": 64,
    "candidates": 256,
    "clusters": _make_level(64, 0.3, 16, 64, 128),
}
_VOTENET_PAPER = {
    "levels": (
        _make_level(2048, 0.2, 64, 64, 64, 128),
        _make_level(1024, 0.4, 32, 128, 128, 256),
        _make_level(512, 0.8, 16, 128, 128, 256),
        _make_level(256, 1.2, 16, 128, 128, 256),
    ),
    "seed_width": 256,
    "vote_width": 256,
    "candidates": 1024,
    "clusters": _make_level(128, 0.3, 16, 128, 128, 128),
}
_DETR_SMALL = {
    "tokens": _make_level(256, 0.35, 32, 32, 64, 96),
    "attention_heads": 3,
    "encoder_layers": 3,
    "encoder_width": 128,
    "projection_layers": 1,
    "queries": 160,
    "decoder_layers": 3,
    "decoder_width": 128,
    "readout_layers": 1,
    "ranges": (0.3, 0.6, 1.2),
    "matches": 4,
}
_DETR_PAPER = {
    "tokens": _make_level(2048, 0.2, 64, 64, 128, 256),
    "attention_heads": 4,
    "encoder_layers": 3,
    "encoder_width": 128,
    "projection_layers": 3,
    "queries": 128,
    "decoder_layers": 8,
    "decoder_width": 256,
    "readout_layers": 2,
    "dropout": 0.1,
    "readout_dropout": 0.3,
}
_MASKED_DETR_SMALL = _DETR_SMALL | {
    "tokens": _make_level(384, 0.25, 24, 32, 96),
    "thinning": _make_level(192, 0.5, 16, 64, 96),
    "masks": (0.5, 1.0, 1.5),
}
_MASKED_DETR_PAPER = _DETR_PAPER | {
    "thinning": _make_level(1024, 0.4, 32, 256, 256, 256),
    "masks": (0.16, 0.64, 1.44),
    "projection_layers": 2,
}
_CAGROUP_SMALL = {
    "voxel": 0.05,
    "widths": (16, 32, 48, 64, 64),
    "blocks": 1,
    "width": 32,
    "threshold": 0.15,
    "cell_share": 0.22,
    "kernels": (3, 3),
    "positives": 12,
    "candidates": 192,
    "proposals": 32,
    "grid": 4,
    "grid_kernel": 3,
    "grid_width": 16,
    "refining_width": 64,
}
_CAGROUP_PAPER = {
    "voxel": 0.02,
    "widths": (64, 64, 128, 256, 512),
    "blocks": 2,
    "width": 64,
    "threshold": 0.05,
    "cell_share": 0.15,
    "kernels": (9, 5),
    "positives": 18,
    "candidates": 1024,
    "proposals": 128,
    "grid": 7,
    "grid_kernel": 5,
    "grid_width": 128,
    "refining_width": 256,
    "dropout": 0.3,
}

RELEASED_CONFIGS: dict[tuple[DetectorName, Preset], list[dict[str, Any]]] = {
    ("votenet", "small"): [_VOTENET_SMALL],
    ("votenet", "paper"): [_VOTENET_PAPER],
    ("3detr", "small"): [_DETR_SMALL],
    ("3detr", "paper"): [_DETR_PAPER],
    ("3detr-m", "small"): [_MASKED_DETR_SMALL],
    ("3detr-m", "paper"): [_MASKED_DETR_PAPER],
    ("cagroup3d", "small"): [_CAGROUP_SMALL],
    ("cagroup3d", "paper"): [_CAGROUP_PAPER],
}
