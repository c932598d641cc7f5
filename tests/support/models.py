"""Helpers that load and compare models."""

import torch

from coteach3d.core.detectors.protocol import ClassInfo
from coteach3d.core.model.serialization import load_model
from coteach3d.core.starter import read_starter_file


def load_starter_model():
    return load_model(read_starter_file(), torch.device("cpu"))


def make_class_infos(*class_names, count=10):
    return [ClassInfo(class_name, count, (1, 1, 1)) for class_name in class_names]


def has_same_weights(first_module, second_module):
    first_state = first_module.state_dict()
    second_state = second_module.state_dict()
    return first_state.keys() == second_state.keys() and all(
        torch.equal(first_state[weight_key], second_state[weight_key]) for weight_key in first_state
    )
