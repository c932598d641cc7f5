"""The allowed values of the options that the API, the client and the command line share."""

from typing import Literal

Unit = Literal["m", "cm", "mm", "ft", "in"]
UpAxis = Literal["x", "y", "z", "-x", "-y", "-z"]
ScanFormat = Literal[
    "npy", "npz", "bin", "json", "ply", "pcd", "las", "laz", "e57", "png",
    "obj", "glb", "stl", "pts", "xyz", "csv", "tsv", "txt", "asc",
]  # fmt: skip
DatasetSplit = Literal["train", "val"]
LabelFormat = Literal["coteach3d", "labelcloud", "sustechpoints", "kitti"]

DetectorName = Literal["votenet", "3detr", "3detr-m", "cagroup3d"]
Preset = Literal["small", "paper"]
InitialWeights = Literal["starter", "scratch"]  # `init` also accepts a version number

TrainingMethod = Literal["branch", "sdcot++", "sdcot", "finetune", "freeze"]
Supervision = Literal["3d", "2d"]
ExistingClassPolicy = Literal["refuse", "extend"]
PromotionPolicy = Literal["auto", "always", "never"]
