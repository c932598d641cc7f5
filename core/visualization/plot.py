"""Matplotlib plots of scans and their boxes."""

import io
import math
import threading
import warnings
from collections.abc import Sequence
from itertools import product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy import ndarray

from coteach3d.core.geometry.frames import Frame
from coteach3d.core.io.labels.schema import Box
from coteach3d.core.visualization.preview import Preview

DEFAULT_COLOUR = "#1f6fb2"
HIGHLIGHT_COLOUR = "#d9480f"
CLIP_HEIGHT = 1.9  # metres above the floor, so that a ceiling occludes nothing
VIEW_ELEVATION = math.radians(55)
UNIT_BOX_CORNERS = np.array(list(product((-0.5, 0.5), repeat=3)))
# A path through UNIT_BOX_CORNERS that covers all twelve edges.
WIREFRAME_CORNER_INDICES = [0, 2, 6, 4, 0, 1, 3, 2, 3, 7, 6, 7, 5, 4, 5, 1]
MAX_CAPTIONED_BOXES = 40
MAX_DRAWN_BOXES = 2000

_render_lock = threading.Lock()  # Matplotlib's font caches are shared between threads


def _project_points(xyz: ndarray) -> tuple[ndarray, ndarray]:
    """Project `xyz` [N, 3] orthographically, from VIEW_ELEVATION, to plot coordinates x and y."""
    return xyz[:, 0], xyz[:, 1] * math.sin(VIEW_ELEVATION) + xyz[:, 2] * math.cos(VIEW_ELEVATION)


def draw_scan(
    axes: Axes, xyz: ndarray, boxes: Sequence[Box], highlighted_class: str | None = None
) -> None:
    """Draw an oblique top view of `xyz` [N, 3] and `boxes`, in metres with z up, on `axes`.

    Highlight the boxes of `highlighted_class`, and the boxes that contain no points.
    """
    heights = xyz[:, 2] - np.quantile(xyz[:, 2], 0.01)
    max_height = max(CLIP_HEIGHT, np.quantile(heights, 0.6))
    draw_order = np.argsort(heights)[: (heights <= max_height).sum()]
    x, y = _project_points(xyz[draw_order])
    shades = heights[draw_order] / max_height
    axes.scatter(x, y, c=shades, s=1, cmap="Greys", vmin=-0.3, vmax=1, linewidths=0)
    for box in boxes[:MAX_DRAWN_BOXES]:
        local_corners = (UNIT_BOX_CORNERS * box.size)[WIREFRAME_CORNER_INDICES]
        x, y = _project_points(box.center + local_corners @ box.get_axes(Frame()).T)
        is_highlighted = box.label == highlighted_class or getattr(box, "points", None) == 0
        colour = HIGHLIGHT_COLOUR if is_highlighted else DEFAULT_COLOUR
        axes.plot(x, y, color=colour, linewidth=1.1)
        if len(boxes) <= MAX_CAPTIONED_BOXES:
            score = getattr(box, "score", None)
            axes.text(
                x.mean(),
                y.max(),
                box.label if score is None else f"{box.label} {score:.2f}",
                c="white",
                size=8,
                ha="center",
                bbox={"facecolor": colour, "edgecolor": "none", "pad": 1.2},
                parse_math=False,
            )
    axes.set_aspect("equal")
    axes.set_axis_off()


def render_previews(previews: Sequence[Preview]) -> bytes:
    """Render `previews` as one PNG, with two scans per row."""
    column_count = min(len(previews), 2)
    row_count = (len(previews) + 1) // 2
    png_buffer = io.BytesIO()
    with _render_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure((7 * column_count, 5.5 * row_count), layout="tight")
        for subplot_index, preview in enumerate(previews, 1):
            axes = figure.add_subplot(row_count, column_count, subplot_index)
            draw_scan(axes, np.array(preview.points), preview.boxes)
            axes.set_title(preview.name[-60:], size=10, parse_math=False)
        figure.savefig(png_buffer, format="png", dpi=110)
    return png_buffer.getvalue()
