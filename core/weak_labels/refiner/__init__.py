"""Training the network that refines coarse 3D boxes."""
