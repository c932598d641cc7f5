"""Mesh files load to the triangles that they define, or are rejected with the cause."""

import sys

import numpy as np
import pytest

from coteach3d.core.errors import BadInputError, TooLargeError
from coteach3d.core.io.scans.glb import load_glb_mesh
from coteach3d.core.io.scans.load import load_scan
from coteach3d.core.io.scans.obj import load_obj_mesh
from coteach3d.core.io.scans.ply import load_ply_mesh
from coteach3d.core.io.scans.stl import load_stl_mesh
from support.files import make_zip_bytes
from support.meshes import (
    BOX_QUADS,
    BOX_SIZE,
    BOX_TRIANGLES,
    BOX_VERTICES,
    encode_ascii_stl,
    encode_binary_stl,
    encode_glb,
    encode_obj,
    encode_ply_mesh,
)

LOADERS = {"ply": load_ply_mesh, "obj": load_obj_mesh, "stl": load_stl_mesh, "glb": load_glb_mesh}
PLY_ENCODINGS = ("ascii", "binary_little_endian", "binary_big_endian")
MIXED_POLYGONS = [*BOX_TRIANGLES[:4], *BOX_QUADS[2:]]
OBJ = encode_obj(BOX_VERTICES, MIXED_POLYGONS)
ASCII_STL = encode_ascii_stl(BOX_VERTICES, BOX_TRIANGLES)
BINARY_STL = encode_binary_stl(BOX_VERTICES, BOX_TRIANGLES)
BOX_FILES = {
    **{
        f"{name}.ply": encode_ply_mesh(BOX_VERTICES, MIXED_POLYGONS, name) for name in PLY_ENCODINGS
    },
    "mixed.obj": OBJ,
    "ascii.stl": ASCII_STL,
    "binary.stl": BINARY_STL,
    "box.glb": encode_glb(),
}
BOX_VARIANTS = {
    "quads.ply": encode_ply_mesh(BOX_VERTICES, BOX_QUADS),
    "triangles.ply": encode_ply_mesh(BOX_VERTICES, BOX_TRIANGLES).replace(b"_indices", b"_index"),
    "quads.obj": encode_obj(BOX_VERTICES, BOX_QUADS, "{}/1/1") + b"vt 0 0\nvn 0 0 1\n",
    "normals.obj": encode_obj(BOX_VERTICES, MIXED_POLYGONS, "{}//1"),
    "bom.obj": b"\xef\xbb\xbf" + OBJ.replace(b"\n", b"\r\n"),
    "utf-16.obj": OBJ.decode().encode("utf-16"),
    "tabs.obj": OBJ.replace(b" ", b"\t").replace(b"\n", b" # caf\xe9\r  "),
    "commas.obj": OBJ.replace(b".", b","),
    "continued.obj": OBJ.replace(b"f 1 ", b"f 1 \\\n"),
    "edges.obj": OBJ + b"l 1 2\nf 1 8\n",
    "relative.obj": b"".join(
        encode_obj(corners, []) + b"f -3/1 -2/1 -1/1\n" for corners in BOX_VERTICES[BOX_TRIANGLES]
    ),
    "solid-header.stl": encode_binary_stl(BOX_VERTICES, BOX_TRIANGLES, b"solid box") + b"\0\0",
    "upper-case.stl": ASCII_STL.upper().replace(b"\n", b"\r").replace(b".", b","),
    "utf-16.stl": ASCII_STL.decode().encode("utf-16"),
    "solids.stl": encode_ascii_stl(BOX_VERTICES, BOX_TRIANGLES[:5], "solid vertex facet")
    + encode_ascii_stl(BOX_VERTICES, BOX_TRIANGLES[5:], "facet"),
    "camera.glb": encode_glb(
        nodes=[{"camera": 0, "mesh": 0}],
        cameras=[{"perspective": {"yfov": 1, "znear": 1, "aspectRatio": 1}}],
    ),
}


def list_triangles(vertices, faces):
    return sorted(sorted(corners) for corners in vertices[faces].round(5).tolist())


def assert_triangles(mesh, expected_vertices, expected_faces=BOX_TRIANGLES):
    expected = list_triangles(expected_vertices, np.array(expected_faces))
    assert list_triangles(mesh.vertices.astype(float), mesh.faces) == expected


@pytest.mark.parametrize("file_name", BOX_FILES | BOX_VARIANTS)
def test_loader_returns_triangles_of_box(file_name):
    assert_triangles(LOADERS[file_name[-3:]]((BOX_FILES | BOX_VARIANTS)[file_name]), BOX_VERTICES)


def test_load_scan_returns_same_sample_for_every_format():
    scans = {name: load_scan(data, name=name) for name, data in BOX_FILES.items()}
    for name, scan in scans.items():
        np.testing.assert_allclose(scan.xyz, scans["mixed.obj"].xyz, atol=1e-6)
        assert (scan.unit, scan.default_up) == (("m", "y") if name == "box.glb" else (None, None))
    np.testing.assert_allclose(np.ptp(scans["mixed.obj"].xyz, axis=0), BOX_SIZE)


@pytest.mark.parametrize("seed", range(10))
def test_loaders_split_random_polygons_into_fans(seed):
    rng = np.random.default_rng(seed)
    vertices = rng.integers(-999, 999, (30, 3)) / 8
    corner_counts = rng.integers(3, 9, 1 if seed % 2 else 20).repeat(rng.integers(1, 4))
    polygons = [rng.permutation(30)[:count] for count in corner_counts]
    fans = [polygon[[0, i - 1, i]] for polygon in polygons for i in range(2, len(polygon))]
    assert_triangles(load_obj_mesh(encode_obj(vertices, polygons)), vertices, fans)
    for encoding in PLY_ENCODINGS:
        mesh = load_ply_mesh(encode_ply_mesh(vertices, polygons, encoding))
        assert_triangles(mesh, vertices, fans)


def test_load_scan_keeps_points_and_colours_of_file_without_faces():
    colours = BOX_VERTICES / BOX_SIZE
    primitive = {"attributes": {"POSITION": 0, "COLOR_0": 1}, "mode": 0}
    for name, data in {
        "s.obj": encode_obj(np.hstack([BOX_VERTICES, colours]), []),
        "s.glb": encode_glb([BOX_VERTICES, colours], meshes=[{"primitives": [primitive]}]),
        "s.ply": encode_ply_mesh(BOX_VERTICES, [], colours=colours.astype(int) * 255),
    }.items():
        scan = load_scan(data, name=name, with_colour=True)
        np.testing.assert_array_equal(scan.xyz, BOX_VERTICES)
        np.testing.assert_array_equal(scan.colour, colours * 255)


def test_load_scan_interpolates_vertex_colours():
    colours = BOX_VERTICES / BOX_SIZE
    primitive = {"attributes": {"POSITION": 0, "COLOR_0": 2}, "indices": 1}
    for name, data in {
        "s.obj": encode_obj(np.hstack([BOX_VERTICES, colours]), BOX_QUADS),
        "s.glb": encode_glb(
            [BOX_VERTICES, BOX_TRIANGLES, colours], meshes=[{"primitives": [primitive]}]
        ),
        "s.ply": encode_ply_mesh(BOX_VERTICES, BOX_QUADS, colours=colours.astype(int) * 255),
    }.items():
        scan = load_scan(data, name=name, with_colour=True)
        assert np.abs(scan.colour - scan.xyz / BOX_SIZE * 255).max() < 0.501
    assert load_scan(data, name=name).colour is None


def test_glb_loader_applies_nested_transforms_to_each_instance():
    quarter_turn = [0, 0, 0.5**0.5, 0.5**0.5]  # about z
    matrix = [2, 0, 0, 0, 0, 2, 0, 0, 0, 0, 2, 0, 0, 0, 5, 1]  # column-major
    nodes = [
        {"children": [1, 2], "translation": [10, 0, 0]},
        {"mesh": 0, "rotation": quarter_turn, "scale": [1, 3, 1]},
        {"mesh": 0, "matrix": matrix},
        {"mesh": 0},  # not in the scene
    ]
    x, y, z = BOX_VERTICES.T
    expected = np.vstack([np.stack([10 - 3 * y, x, z], 1), BOX_VERTICES * 2 + [10, 0, 5]])
    mesh = load_glb_mesh(encode_glb(nodes=nodes))
    assert_triangles(mesh, expected, np.vstack([BOX_TRIANGLES, BOX_TRIANGLES + 8]))


def test_glb_loader_expands_gpu_instances_of_primitives_that_share_vertices():
    arrays = [np.vstack([BOX_VERTICES, [99, 99, 99]]), BOX_TRIANGLES[:2], BOX_TRIANGLES[2:]]
    arrays += [np.array([[0.0, 0, 0], [0, 0, 5]]), np.array([[0.0, 0, 0, 1], [0, 0, 1, 0]])]
    arrays += [np.array([[1.0, 1, 1], [2, 1, 1]])]
    instancing = {"attributes": {"TRANSLATION": 3, "ROTATION": 4, "SCALE": 5}}
    node = {"mesh": 0, "scale": [1, 1, 2], "extensions": {"EXT_mesh_gpu_instancing": instancing}}
    primitives = [{"attributes": {"POSITION": 0}, "indices": index} for index in (1, 2)]
    mesh = load_glb_mesh(encode_glb(arrays, nodes=[node], meshes=[{"primitives": primitives}]))
    expected = np.vstack([BOX_VERTICES, BOX_VERTICES * [-2, -1, 1] + [0, 0, 5]]) * [1, 1, 2]
    assert_triangles(mesh, expected, np.vstack([BOX_TRIANGLES, BOX_TRIANGLES + 8]))
    assert mesh.vertices.max() < 99


def test_loaders_open_no_referenced_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "referenced.file").write_bytes(BOX_VERTICES.astype("<f4").tobytes())
    opened_paths = []

    def record_open(event, arguments):
        if event == "open" and str(arguments[0]).endswith("referenced.file"):
            opened_paths.append(arguments[0])

    sys.addaudithook(record_open)
    assert_triangles(load_obj_mesh(b"mtllib referenced.file\nusemtl a\n" + OBJ), BOX_VERTICES)
    textured = encode_glb(images=[{"uri": "referenced.file"}], textures=[{"source": 0}])
    assert_triangles(load_glb_mesh(textured), BOX_VERTICES)
    with pytest.raises(BadInputError, match=r"another file, 'referenced\.file'.*self-contained"):
        load_glb_mesh(encode_glb(buffers=[{"uri": "referenced.file", "byteLength": 96}]))
    assert not opened_paths


INVALID_FILES = [
    ("ply", encode_ply_mesh(BOX_VERTICES, [[0, 1, 8]]), "index 8, but the mesh has 8 vertices"),
    ("ply", encode_ply_mesh(BOX_VERTICES, [[0, 1, -1]]), "index -1"),
    ("ply", encode_ply_mesh(BOX_VERTICES, [[0, 1, 2.5]], "ascii"), "index 2.5"),
    ("ply", BOX_FILES["ascii.ply"] + b"1 2 3\n", "8 face rows, but the body has more"),
    ("obj", OBJ + b"f 1 2 9\n", "vertex that the file does not define"),
    ("obj", OBJ + b"f 1 2 -9\n", "vertex that the file does not define"),
    ("obj", OBJ + b"f 0 1 2\n", "line 17 is 'f 0 1 2'; expected vertex indices, which start at 1"),
    ("obj", b"v 1 2\n" + OBJ, "line 1 is 'v 1 2'; expected numbers"),
    ("obj", OBJ + b"v 1 2 three\n", "line 17 is 'v 1 2 three'"),
    ("obj", b"d\x86\x03\0" + bytes(99), "no vertex statement"),
    ("stl", BINARY_STL[:-50], "declares 12 faces, which take 684 bytes, but has 634"),
    ("stl", ASCII_STL[: ASCII_STL.rindex(b"facet normal")], "truncated"),
    ("stl", ASCII_STL.replace(b"vertex 0.0", b"vertex", 1), "line 4 is 'vertex 0.0 0.0'"),
    ("stl", encode_ascii_stl(BOX_VERTICES, BOX_QUADS), "24 vertices for 6 facets"),
    ("stl", b"solid a\nendsolid a\n", "no facets"),
    ("glb", encode_glb([BOX_VERTICES, BOX_TRIANGLES + 1]), "index 8"),
    ("glb", encode_glb(extensionsRequired=["KHR_draco_mesh_compression"]), "draco.*Export"),
    ("glb", encode_glb(extensionsRequired=["EXT_meshopt_compression"]), "meshopt.*Export"),
    ("glb", encode_glb(accessors=[{"count": 10**12}] * 2), "accessor 0 is sparse or compressed"),
    ("glb", encode_glb(nodes=[{"mesh": 0, "children": [0]}]), "node 0 has 2 parents"),
    ("glb", encode_glb(nodes=[{"mesh": 7}]), "out of bounds"),
    ("glb", encode_glb(nodes=[{}]), "no triangles or points"),
    ("glb", b'{"asset": {"version": "2.0"}}', "no binary glTF 2 header"),
    ("usdz", make_zip_bytes({"room.usda": "#usda 1.0"}), "Export the scan as GLB"),
]


@pytest.mark.parametrize(
    ("format", "data", "message"), INVALID_FILES, ids=[case[2] for case in INVALID_FILES]
)
def test_load_scan_names_cause_of_invalid_mesh(format, data, message):
    with pytest.raises(BadInputError, match=message):
        load_scan(data, name=f"s.{format}")


def test_glb_loader_rejects_instancing_bombs():
    arrays = [BOX_VERTICES, np.tile(BOX_TRIANGLES, (1000, 1)), np.zeros((2000, 3))]
    scene = {"scenes": [{"nodes": list(range(2000))}], "nodes": [{"mesh": 0}] * 2000}
    extensions = {"EXT_mesh_gpu_instancing": {"attributes": {"TRANSLATION": 2}}}
    with pytest.raises(TooLargeError, match="72,000,000 vertices or indices"):
        load_glb_mesh(encode_glb(arrays, **scene))
    with pytest.raises(TooLargeError, match="72,002,000 vertices or indices"):  # with translations
        load_glb_mesh(encode_glb(arrays, nodes=[{"mesh": 0, "extensions": extensions}]))
    meshes = [{"primitives": [{"attributes": {"POSITION": 0}, "indices": 1}] * 100}]
    with pytest.raises(TooLargeError, match="200,000 primitives"):
        load_glb_mesh(encode_glb(meshes=meshes, **scene))


@pytest.mark.parametrize("file_name", sorted(BOX_FILES.keys() - {"mixed.obj"}))
def test_load_scan_rejects_truncated_mesh(file_name):
    data = BOX_FILES[file_name]
    for length in range(1, len(data) - 6, 7):
        with pytest.raises(BadInputError, match=file_name):
            load_scan(data[:length], name=file_name)


@pytest.mark.parametrize("file_name", BOX_FILES)
def test_load_scan_reads_or_rejects_corrupt_mesh(file_name, monkeypatch):
    for constant in ("MIN_SAMPLE_COUNT", "MAX_SAMPLE_COUNT"):
        monkeypatch.setattr(f"coteach3d.core.io.scans.mesh_sampling.{constant}", 500)
    rng = np.random.default_rng(0)
    for _ in range(60):
        data = bytearray(BOX_FILES[file_name])
        data[rng.integers(len(data))] = rng.choice(list(b"\0\xff\x7f-9e \n"))
        try:
            scan = load_scan(bytes(data), name=file_name, with_colour=True)
        except (BadInputError, TooLargeError) as error:
            assert not isinstance(error.__cause__, MemoryError)
        else:
            assert np.isfinite(scan.xyz).all()
