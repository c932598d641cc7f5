"""The check that an export's file name does not claim another model format."""

from pathlib import Path

from coteach3d.core.errors import BadInputError

SUFFIXES_BY_MODEL_FORMAT = {
    "ONNX": (".onnx", ".ort"),
    "PyTorch": (".pt", ".pth", ".pt2", ".pte", ".ptl", ".ckpt", ".torchscript", ".jit"),
    "pickle": (".pkl", ".pickle", ".joblib"),
    "TensorRT": (".engine", ".plan", ".trt"),
    "TensorFlow": (".pb", ".tflite", ".keras", ".h5", ".hdf5"),
    "Core ML": (".mlmodel", ".mlpackage"),
    "OpenVINO": (".xml",),
    "GGUF": (".gguf",),
    "NumPy": (".npy", ".npz"),
}


def check_export_suffix(path: Path) -> None:
    """Raise BadInputError if the suffix of `path` names a model format other than safetensors."""
    for format_name, suffixes in SUFFIXES_BY_MODEL_FORMAT.items():
        if path.suffix.lower() in suffixes:
            raise BadInputError(
                f"the suffix {path.suffix} names the {format_name} format, "
                "but a model is written only as safetensors",
                file=str(path),
                remedy=f"Name the file {path.with_suffix('.safetensors')}.",
            )
