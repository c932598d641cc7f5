"""Mapping of detections to the output tensors of the Open Inference Protocol."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from fastapi import Response
from numpy import ndarray

from coteach3d.api.kserve.inputs import MODEL_NAME
from coteach3d.api.kserve.tensors import (
    JSON_LENGTH_HEADER,
    InferRequest,
    InferResponse,
    encode_output_tensor,
)
from coteach3d.api.schemas.responses import DetectResponse
from coteach3d.core.io.labels.schema import boxes_to_array
from coteach3d.core.schemas.frames import compute_tilt_degrees
from coteach3d.core.schemas.media_types import BINARY_MEDIA_TYPE, JSON_MEDIA_TYPE


@dataclass(frozen=True, slots=True)
class OutputSpec:
    datatype: str
    shape: list[int]
    extract_values: Callable[[DetectResponse], ndarray | Sequence[str]]


def _extract_rotations(response: DetectResponse) -> ndarray:
    rotations = [box.rotation for box in response.boxes if box.rotation]
    return np.array(rotations).reshape(-1, 3, 3)


OUTPUT_SPECS = {
    # FP64, since the caller's frame may be georeferenced.
    "boxes": OutputSpec("FP64", [-1, 7], lambda response: boxes_to_array(response.boxes)),
    "scores": OutputSpec(
        "FP32", [-1], lambda response: np.array([box.score for box in response.boxes])
    ),
    "labels": OutputSpec("BYTES", [-1], lambda response: [box.label for box in response.boxes]),
    "rotations": OutputSpec("FP64", [-1, 3, 3], _extract_rotations),
    "warnings": OutputSpec("BYTES", [-1], lambda response: response.warnings),
}


def _build_frame_parameters(response: DetectResponse) -> dict[str, str | float]:
    """Return the frame of `response` as scalars, since a parameter cannot be a list."""
    parameters: dict[str, str | float] = {
        "unit": response.unit,
        "up": response.up,
        "estimated": ",".join(response.estimated),
    }
    if response.pose:
        parameters["pose"] = json.dumps(response.pose)
        if "pose" in response.estimated:
            parameters["tilt_degrees"] = round(compute_tilt_degrees(response.up, response.pose), 2)
    return parameters


def build_infer_response(request: InferRequest, response: DetectResponse) -> Response:
    """Encode the outputs that `request` names, or all outputs, as JSON or binary tensors."""
    default_is_binary = bool(request.parameters.get("binary_data_output"))
    is_binary_by_output = {
        output.name: output.parameters.binary_data for output in request.outputs or ()
    }
    outputs = [
        encode_output_tensor(
            output_name,
            OUTPUT_SPECS[output_name].datatype,
            OUTPUT_SPECS[output_name].extract_values(response),
            default_is_binary if is_binary is None else is_binary,
        )
        for output_name, is_binary in (is_binary_by_output or dict.fromkeys(OUTPUT_SPECS)).items()
    ]
    tensors, payloads = zip(*outputs, strict=True)
    infer_response = InferResponse(
        model_name=MODEL_NAME,
        model_version=str(response.version),
        id=request.id,
        parameters=_build_frame_parameters(response),
        outputs=list(tensors),
    )
    json_bytes = infer_response.model_dump_json(exclude_defaults=True).encode()
    if all(tensor.data is not None for tensor in tensors):
        return Response(json_bytes, media_type=JSON_MEDIA_TYPE)
    headers = {JSON_LENGTH_HEADER: str(len(json_bytes))}
    return Response(
        b"".join([json_bytes, *payloads]), headers=headers, media_type=BINARY_MEDIA_TYPE
    )
