"""Inference: batched network execution, NMS, tile merging and the detection pipeline."""
