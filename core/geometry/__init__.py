"""Geometry: oriented 3D boxes, coordinate frames, rotations and pinhole cameras."""
