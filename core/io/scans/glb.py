"""Loader for binary glTF: the meshes and points of its scene, with their node transforms."""

import io
import json
import struct
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from numpy import ndarray
from scipy.spatial.transform import Rotation
from trimesh.exchange.gltf import load_glb

from coteach3d.core.errors import BadInputError, TooLargeError
from coteach3d.core.io.limits import JSON_EXPANSION, MAX_JSON_SCAN_BYTES, MAX_POINTS, MAX_SCAN_BYTES
from coteach3d.core.io.scans.triangle_mesh import (
    NO_FACES,
    TriangleMesh,
    concatenate_meshes,
    convert_vertex_colours,
)
from coteach3d.core.runtime.memory import require_memory, require_text_memory

Json = dict[str, Any]

HEADER = struct.Struct("<4sIII4s")  # magic, version, file length, JSON length, JSON chunk type
BYTES_PER_ELEMENT = 100  # for a vertex or an index of an instance
MAX_PRIMITIVES = 100_000  # also of nodes
INSTANCING_EXTENSION = "EXT_mesh_gpu_instancing"
COMPRESSION_EXTENSIONS = {
    "KHR_draco_mesh_compression",
    "EXT_meshopt_compression",
    "KHR_meshopt_compression",
}
EXPORT_REMEDY = "Export a self-contained GLB without Draco or meshopt compression, or PLY or OBJ."
POINTS_MODE = 0
LINE_MODES = (1, 2, 3)


def _split_chunks(data: bytes) -> tuple[Json, memoryview]:
    """Return the JSON document of the GLB file `data`, and the chunks that follow it."""
    magic, version, file_length, json_length, _ = HEADER.unpack(
        data[: HEADER.size].ljust(HEADER.size)
    )
    if (magic, version) != (b"glTF", 2):
        raise BadInputError("the file has no binary glTF 2 header", remedy=EXPORT_REMEDY)
    if file_length > len(data):
        raise ValueError(
            f"the header declares {file_length:,} bytes, but the file has {len(data):,}"
        )
    _check_count(json_length, MAX_JSON_SCAN_BYTES, "bytes of JSON")
    require_text_memory(json_length, JSON_EXPANSION)
    json_end = HEADER.size + json_length
    return json.loads(data[HEADER.size : json_end]), memoryview(data)[json_end:file_length]


def _join_chunks(document: Json, binary_chunks: memoryview) -> bytes:
    json_chunk = json.dumps(document).encode()
    file_length = HEADER.size + len(json_chunk) + len(binary_chunks)
    header = HEADER.pack(b"glTF", 2, file_length, len(json_chunk), b"JSON")
    return b"".join([header, json_chunk, binary_chunks])


def _check_count(count: int, max_count: int, description: str) -> None:
    if count > max_count:
        raise TooLargeError(
            f"the scene has {count:,} {description}, which exceeds the limit of {max_count:,}",
            remedy="Split or simplify the scene.",
        )


def _get_instance_accessors(extensions: Json) -> dict[str, int]:
    """Return the accessor index of each per-instance attribute in a node's `extensions`."""
    return extensions.get(INSTANCING_EXTENSION, {}).get("attributes", {})


def _check_storage(document: Json) -> None:
    """Reject compressed or external geometry."""
    if extensions := COMPRESSION_EXTENSIONS.intersection(document.get("extensionsRequired", [])):
        raise BadInputError(f"the mesh is compressed with {min(extensions)}", remedy=EXPORT_REMEDY)
    for buffer in document.get("buffers", []):
        if not (uri := buffer.get("uri", "data:")).startswith("data:"):
            raise BadInputError(f"the mesh is in another file, {uri[:80]!r}", remedy=EXPORT_REMEDY)


def _extract_geometry(document: Json) -> Json:
    """Return the parts of `document` that define surfaces and points.

    A mesh of one point primitive, named after the accessor's index, is added for each per-instance
    attribute, because trimesh decodes only the accessors of primitives.
    """
    accessors = document.get("accessors", [])
    used_accessors: dict[int, int] = {}  # new index by index in `document`

    def register_accessor(index: int) -> int:
        if "sparse" in accessors[index] or "bufferView" not in accessors[index]:
            raise BadInputError(
                f"accessor {index} is sparse or compressed",
                remedy="Export the GLB without sparse accessors or compression, or PLY or OBJ.",
            )
        if accessors[index]["count"] < 0:
            raise ValueError(f"accessor {index} has the count {accessors[index]['count']}")
        return used_accessors.setdefault(index, len(used_accessors))

    def extract_primitive(primitive: Json) -> Json:
        attributes = {
            name: register_accessor(index)
            for name, index in primitive["attributes"].items()
            if name in ("POSITION", "COLOR_0")
        }
        extracted_primitive = {"attributes": attributes, "mode": primitive.get("mode", 4)}
        if "indices" in primitive:
            extracted_primitive["indices"] = register_accessor(primitive["indices"])
        return extracted_primitive

    meshes: list[Json] = [
        {
            "primitives": [
                extract_primitive(primitive)
                for primitive in mesh["primitives"]
                if "POSITION" in primitive["attributes"] and primitive.get("mode") not in LINE_MODES
            ]
        }
        for mesh in document.get("meshes", [])
    ]
    # trimesh omits a camera's node, and with it the node's mesh and children.
    nodes = [
        {key: value for key, value in node.items() if key not in ("camera", "name", "extras")}
        for node in document.get("nodes", [])
    ]
    for index in {
        index
        for node in nodes
        for index in _get_instance_accessors(node.get("extensions", {})).values()
    }:
        primitive = extract_primitive({"attributes": {"POSITION": index}, "mode": POINTS_MODE})
        meshes.append({"name": f"accessor {index}", "primitives": [primitive]})
    return {
        "scenes": [(document.get("scenes") or [{}])[document.get("scene", 0)]],
        "nodes": nodes,
        "meshes": meshes,
        "accessors": [accessors[index] for index in used_accessors],
        "bufferViews": document.get("bufferViews", []),
        "buffers": document.get("buffers", []),
    }


def _check_scene_size(geometry: Json, source_accessors: list[Json]) -> None:
    """Reject a scene that is too large with its instances expanded, before decoding it."""
    accessors, nodes, meshes = geometry["accessors"], geometry["nodes"], geometry["meshes"]
    _check_count(len(nodes), MAX_PRIMITIVES, "nodes")
    child_counts = Counter(geometry["scenes"][0].get("nodes", []))
    node_counts: Counter[int] = Counter()  # by mesh index
    instance_counts: Counter[int] = Counter()
    for node in nodes:
        child_counts.update(node.get("children", []))
        if "mesh" in node:
            mesh_index = range(len(meshes))[node["mesh"]]
            attributes = _get_instance_accessors(node.get("extensions", {}))
            node_counts[mesh_index] += 1
            instance_counts[mesh_index] += max(
                (source_accessors[index]["count"] for index in attributes.values()), default=1
            )
    for node_index, parent_count in child_counts.most_common(1):
        if parent_count > 1:
            raise ValueError(f"node {node_index} has {parent_count} parents; glTF allows one")
    primitive_count = instance_count = element_count = 0
    for mesh_index, mesh in enumerate(meshes):
        for primitive in mesh["primitives"]:
            indices = [*primitive["attributes"].values(), primitive.get("indices")]
            count = max(accessors[index]["count"] for index in indices if index is not None)
            primitive_count += max(node_counts[mesh_index], 1)
            instance_count += instance_counts[mesh_index]
            element_count += count * max(instance_counts[mesh_index], 1)
    _check_count(primitive_count, MAX_PRIMITIVES, "primitives")
    _check_count(instance_count, 10 * MAX_PRIMITIVES, "instances")
    _check_count(element_count, MAX_POINTS, "vertices or indices in all its instances")
    view_bytes = sum(abs(view["byteLength"]) for view in geometry["bufferViews"])
    _check_count(view_bytes, MAX_SCAN_BYTES, "bytes of buffer views")
    require_memory(2 * view_bytes + BYTES_PER_ELEMENT * element_count)


def _build_instance_transforms(attributes: dict[str, ndarray]) -> ndarray:
    """Return [I, 4, 4] node-from-instance transforms for the [I, 3 or 4] instance `attributes`."""
    transforms = np.tile(np.eye(4), (max(map(len, attributes.values()), default=1), 1, 1))
    if "ROTATION" in attributes:
        transforms[:, :3, :3] = Rotation.from_quat(attributes["ROTATION"].astype(float)).as_matrix()
    if "SCALE" in attributes:
        transforms[:, :3, :3] *= attributes["SCALE"][:, None]
    transforms[:, :3, 3] = attributes.get("TRANSLATION", 0)
    return transforms


def _collect_transforms(scene: Json) -> dict[str, list[ndarray]]:
    """Return the [I, 4, 4] scene-from-primitive transforms of each node, by primitive name."""
    transform_by_frame = {scene["base_frame"]: np.eye(4)}
    transforms_by_primitive = defaultdict(list)
    for edge in scene["graph"]:  # a parent precedes its children
        transform = transform_by_frame[edge["frame_from"]] @ edge["matrix"]
        transform_by_frame[edge["frame_to"]] = transform
        if "geometry" in edge:
            extensions = edge.get("metadata", {}).get("gltf_extensions", {})
            attributes = {
                name: scene["geometry"][f"accessor {index}"]["vertices"]
                for name, index in _get_instance_accessors(extensions).items()
            }
            transforms_by_primitive[edge["geometry"]].append(
                transform @ _build_instance_transforms(attributes)
            )
    return transforms_by_primitive


def _instantiate_primitive(primitive: Json, transforms: ndarray) -> TriangleMesh:
    """Return one copy of trimesh's `primitive` for each of `transforms` [I, 4, 4]."""
    mesh = TriangleMesh(
        primitive["vertices"],
        primitive.get("faces", NO_FACES).astype(np.int64),
        convert_vertex_colours(primitive.get("vertex_colors")),
    )
    vertices, faces, colour = mesh.vertices, mesh.faces, mesh.colour
    if "faces" in primitive:  # primitives may share vertices, and draw only the indexed ones
        usage_mask = np.bincount(faces.ravel(), minlength=len(vertices)) > 0
        if not usage_mask.all():
            vertices, faces = vertices[usage_mask], (np.cumsum(usage_mask) - 1)[faces]
            colour = None if colour is None else colour[usage_mask]
    scene_vertices = vertices @ transforms[:, :3, :3].mT
    scene_vertices += transforms[:, None, :3, 3]
    offsets = np.arange(len(transforms)) * len(vertices)
    return TriangleMesh(
        scene_vertices.reshape(-1, 3),
        (faces + offsets[:, None, None]).reshape(-1, 3),
        None if colour is None else np.tile(colour, (len(transforms), 1)),
    )


def load_glb_mesh(data: bytes) -> TriangleMesh:
    document, binary_chunks = _split_chunks(data)
    _check_storage(document)
    try:
        geometry = _extract_geometry(document)
        _check_scene_size(geometry, document.get("accessors", []))
        scene = load_glb(io.BytesIO(_join_chunks(geometry, binary_chunks)), skip_materials=True)
    except (AssertionError, IndexError) as error:
        raise ValueError(
            "an index or a byte range in the glTF document is out of bounds"
        ) from error
    parts = [
        _instantiate_primitive(scene["geometry"][name], np.concatenate(transforms))
        for name, transforms in _collect_transforms(scene).items()
    ]
    if not parts:
        raise ValueError("the scene has no triangles or points")
    return replace(concatenate_meshes(parts), unit="m", default_up="y")
