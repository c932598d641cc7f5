"""Weak supervision: generate 3D labels from images, with 2D boxes or with class names only."""
