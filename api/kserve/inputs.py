"""Mapping of an inference request to a scan and options. This module must not import torch."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import BinaryIO

from pydantic import ValidationError

from coteach3d.api.kserve.tensors import (
    TENSOR_REMEDY,
    InferRequest,
    ParsedInferRequest,
    parse_infer_request,
)
from coteach3d.api.schemas.detect_request import DetectRequest
from coteach3d.api.serving.scan_tasks import ScanInput, read_whole_file
from coteach3d.core.errors import BadInputError
from coteach3d.core.io.labels.schema import format_validation_errors
from coteach3d.core.io.limits import MAX_SCAN_BYTES
from coteach3d.core.io.scans.load import array_to_scan, load_scan
from coteach3d.core.io.types import Scan
from coteach3d.core.schemas.option_names import check_option_names, match_option_keys

MODEL_NAME = "coteach3d"
# Triton's and MLServer's clients add these parameters, which do not affect the result.
TRANSPORT_PARAMETERS = ("binary_data_output", "priority", "timeout", "content_type", "headers")
PARAMETER_NAMES = DetectRequest.model_fields.keys() - {"version"}
VERSION_REMEDY = f"Use POST /v2/models/{MODEL_NAME}/versions/N/infer."


def _reject_misplaced_options(request: InferRequest) -> None:
    """Raise BadInputError for an option outside `request.parameters`, or a misspelt member.

    Other unknown keys are ignored, because the protocol's clients add their own.
    """
    for key, _ in match_option_keys(request.model_extra or (), InferRequest.model_fields):
        check_option_names([key], InferRequest.model_fields, "member")
    tensors = (*request.inputs, *(request.outputs or ()))
    for container in (request, *(tensor.parameters for tensor in tensors)):
        for key, name in match_option_keys(container.model_extra or (), DetectRequest.model_fields):
            raise BadInputError(
                f"the option {key!r:.100} is outside the request's `parameters`",
                remedy=VERSION_REMEDY if name == "version" else f"Set `{name}` in `parameters`.",
            )


def _parse_detect_options(
    request: InferRequest, version_number: int | None, output_names: Collection[str]
) -> DetectRequest:
    """Validate the outputs and parameters of `request` before any inference runs."""
    for output in request.outputs or ():
        if output.name not in output_names:
            raise BadInputError(f"there is no output {output.name}", remedy=TENSOR_REMEDY)
    _reject_misplaced_options(request)
    if "version" in request.parameters:
        raise BadInputError("`version` is not a parameter", remedy=VERSION_REMEDY)
    parameters = {
        parameter_name: value
        for parameter_name, value in request.parameters.items()
        if parameter_name not in TRANSPORT_PARAMETERS
    }
    check_option_names(parameters, PARAMETER_NAMES, "parameter")
    try:
        return DetectRequest.model_validate(parameters | {"version": version_number})
    except ValidationError as error:
        remedy = "The parameters are the options of POST /detect."
        raise BadInputError(format_validation_errors(error.errors()), remedy=remedy) from error


def _load_input_scan(parsed_request: ParsedInferRequest, options: DetectRequest) -> Scan:
    """Load the scan from the input tensor, which is `points` [N, C] or `file` BYTES [1]."""
    input_label = f"input {parsed_request.input.name}"
    if parsed_request.input.name == "file":
        return load_scan(parsed_request.to_file_bytes(), options, input_label)
    if parsed_request.input.name != "points":
        raise BadInputError(
            f"there is no {input_label}", remedy="Send the input `points` or `file`."
        )
    # Several scans in a batch would otherwise be read as the rows of one organised cloud.
    if (shape := parsed_request.input.shape)[:-2] not in ([], [1]):
        remedy = "Send one scan per request, as [N, 3]. Concurrent requests are batched."
        raise BadInputError(
            f"the tensor shape is {shape}; expected [N, C] or [1, N, C]",
            file=input_label,
            remedy=remedy,
        )
    return array_to_scan(parsed_request.to_array(), options)


def open_infer_request(
    content: BinaryIO,
    headers: Mapping[str, str],
    version_number: int | None,
    output_names: Collection[str],
) -> ScanInput[InferRequest]:
    """Parse the body `content`. The metadata is the request without its input tensor."""
    parsed_request = parse_infer_request(read_whole_file(content), headers, MAX_SCAN_BYTES)
    request = parsed_request.request
    options = _parse_detect_options(request, version_number, output_names)
    read_scan = partial(_load_input_scan, parsed_request, options)
    return ScanInput(options, read_scan, request.model_copy(update={"inputs": []}))
