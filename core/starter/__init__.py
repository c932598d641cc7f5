"""The pretrained starter model that ships in the package. `build` trains it on simulated rooms."""

from importlib.resources import files


def read_starter_file() -> bytes:
    return (files(__name__) / "starter.safetensors").read_bytes()
