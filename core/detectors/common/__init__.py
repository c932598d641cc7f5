"""Layers, heads, box coding and losses that the detectors share."""
