"""Seeded ray-casting simulation of labelled scans: rooms, RGB-D frames and street LiDAR sweeps."""
