"""CAGroup3D (Wang et al., 2022): sparse convolutions, with votes grouped class by class."""
