"""The label file schema: 3D boxes, and camera views with 2D boxes."""
