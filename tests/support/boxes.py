"""Factories of boxes and scenes for tests."""

import math

import numpy as np
import torch

from coteach3d.core.data.scenes import Scene
from coteach3d.core.geometry.boxes import Boxes, LabelledBoxes
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.preprocessing.clouds import PreprocessedCloud


def make_random_boxes(*shape, spread=3.0):
    return Boxes(
        torch.rand(*shape, 3) * spread,
        torch.rand(*shape, 3) * 2 + 0.1,
        (torch.rand(*shape) * 2 - 1) * math.pi,
    )


def make_unit_cubes(*x_centers):
    """Return unit cubes centred at `x_centers` on the x axis."""
    return Boxes.unpack(torch.tensor([[x, 0, 0, 1, 1, 1, 0.0] for x in x_centers]).reshape(-1, 7))


def make_labelled_boxes(boxes, *labels):
    return LabelledBoxes(boxes, torch.tensor(labels, dtype=torch.int64))


def swap_box_axes(boxes):
    """Return equivalent boxes with length and width swapped and yaw increased by 90 degrees."""
    return Boxes(boxes.center, boxes.size[..., [1, 0, 2]], boxes.yaw + math.pi / 2)


def make_scene_from_boxes(labelled_boxes):
    cloud = PreprocessedCloud(np.zeros((1, 3), np.float32), np.zeros(3), Frame())
    return Scene("scan", cloud, labelled_boxes.boxes.pack().numpy(), labelled_boxes.label.numpy())
