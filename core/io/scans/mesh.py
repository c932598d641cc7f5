"""Readers for mesh files: each loads a TriangleMesh and samples its surface."""

from typing import NoReturn

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.scans.glb import load_glb_mesh
from coteach3d.core.io.scans.mesh_sampling import sample_mesh
from coteach3d.core.io.scans.obj import load_obj_mesh
from coteach3d.core.io.scans.raw_points import RawPointData
from coteach3d.core.io.scans.stl import load_stl_mesh


def read_obj(data: bytes, options: ReadingOptions, with_colour: bool) -> RawPointData:
    return sample_mesh(load_obj_mesh(data), options, with_colour)


def read_glb(data: bytes, options: ReadingOptions, with_colour: bool) -> RawPointData:
    return sample_mesh(load_glb_mesh(data), options, with_colour)


def read_stl(data: bytes, options: ReadingOptions, with_colour: bool) -> RawPointData:
    return sample_mesh(load_stl_mesh(data), options, with_colour)


def read_usdz(data: bytes, options: ReadingOptions, with_colour: bool) -> NoReturn:
    raise BadInputError(
        "USDZ scenes are not supported",
        remedy="Export the scan as GLB, OBJ, PLY or STL, or convert it to one of those in Blender.",
    )
