"""From a scan to network inputs: voxelisation, outliers, the floor and tiling."""
