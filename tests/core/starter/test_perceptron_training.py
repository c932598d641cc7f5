"""The scripts that train the frame classifier and the hidden floor's regressor."""

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch

from coteach3d.core.frame_estimation.hypotheses import CLASSIFIER_PATH
from coteach3d.core.preprocessing.hidden_floor import DEPTH_BIN_COUNT, REGRESSOR_PATH
from coteach3d.core.runtime.perceptrons import run_perceptrons
from coteach3d.core.starter import floor_regressor, frame_classifier
from coteach3d.core.starter.perceptrons import train_perceptrons


def read_shapes(path):
    return {key: weight.shape for key, weight in safetensors.numpy.load_file(path).items()}


@pytest.mark.parametrize(
    ("script", "output_width", "packaged_path"),
    [(frame_classifier, 1, CLASSIFIER_PATH), (floor_regressor, DEPTH_BIN_COUNT, REGRESSOR_PATH)],
    ids=["frame", "floor"],
)
def test_train_perceptrons_gives_weights_that_load_and_fit_the_examples(
    tmp_path, script, output_width, packaged_path
):
    examples = [example for index in (1, 2) for example in script.simulate_examples(index)]
    path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file(train_perceptrons(examples, output_width, 100, seed=0), path)
    assert read_shapes(path) == read_shapes(packaged_path)
    is_correct = [
        np.nanargmax(run_perceptrons(path, features.astype(np.float32))) == target
        for features, target in examples
    ]
    assert len(is_correct) >= 10
    assert np.mean(is_correct) > 0.8
