"""The registry of model versions, jobs, datasets and activations. It does not import torch."""
