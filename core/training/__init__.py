"""The training loop for base, joint and class-incremental training."""
