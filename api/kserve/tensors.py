"""The Open Inference Protocol's wire format: JSON, followed by Triton's binary tensor data."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy import ndarray
from pydantic import BaseModel, Field

from coteach3d.core.errors import BadInputError, TooLargeError
from coteach3d.core.io.labels.schema import parse_json
from coteach3d.core.io.limits import JSON_EXPANSION
from coteach3d.core.runtime.memory import hold_memory, require_memory, require_text_memory

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
MAX_JSON_BYTES = 64 << 20
GZIP_OR_ZLIB_WBITS = 32 + zlib.MAX_WBITS
COMPRESSED_CHUNK_BYTES = 16 << 10  # it expands to at most 17 MB
NUMERIC_DTYPES = {
    f"{prefix}{bit_count}": np.dtype(f"<{type_code}{bit_count // 8}")
    for prefix, type_code in (("FP", "f"), ("INT", "i"), ("UINT", "u"))
    for bit_count in (16, 32, 64)
}
UNSUPPORTED_PARAMETERS = ("shared_memory_region", "classification")
TENSOR_REMEDY = "GET /v2/models/coteach3d lists the tensors."

NonNegativeSize = Annotated[int, Field(ge=0, lt=1 << 48)]


class TensorParameters(BaseModel, extra="allow"):
    binary_data_size: NonNegativeSize | None = None
    binary_data: bool | None = None


class NamedTensor(BaseModel):
    name: str
    parameters: TensorParameters = TensorParameters()


class Tensor(NamedTensor):
    shape: list[NonNegativeSize] = Field(max_length=8)
    datatype: str
    data: list[Any] | None = None


class InferRequest(BaseModel, extra="allow"):
    id: str | None = None
    parameters: dict[str, Any] = {}
    inputs: list[Tensor] = Field(min_length=1, max_length=1)
    outputs: list[NamedTensor] | None = None


class InferResponse(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    parameters: dict[str, str | float] = Field(
        {},
        description="The scan's frame: `unit`, `up`, `estimated` (comma-separated), and if the "
        "boxes have `rotations`, `pose` (a JSON matrix). An estimated pose adds `tilt_degrees`",
    )
    outputs: list[Tensor]


@dataclass(frozen=True, slots=True)
class ParsedInferRequest:
    request: InferRequest
    binary_data: memoryview

    @property
    def input(self) -> Tensor:
        return self.request.inputs[0]

    def _make_input_error(self, cause: str, remedy: str = TENSOR_REMEDY) -> BadInputError:
        return BadInputError(cause, file=f"input {self.input.name}", remedy=remedy)

    def to_array(self) -> ndarray:
        """Decode the numeric input tensor, from its JSON `data` or from `binary_data`."""
        tensor = self.input
        element_count = math.prod(tensor.shape)
        if (dtype := NUMERIC_DTYPES.get(tensor.datatype)) is None:
            raise self._make_input_error(
                f"the tensor datatype is {tensor.datatype}", f"Use {', '.join(NUMERIC_DTYPES)}."
            )
        if tensor.data is None:
            if len(self.binary_data) != element_count * dtype.itemsize:
                size_description = (
                    f"{tensor.datatype} {tensor.shape} requires {element_count * dtype.itemsize}"
                )
                raise self._make_input_error(
                    f"the binary data has {len(self.binary_data)} bytes, but {size_description}"
                )
            values = np.frombuffer(self.binary_data, dtype)
        else:
            try:
                with np.errstate(over="ignore"):
                    values = np.array(tensor.data, dtype if dtype.kind == "f" else np.float64)
            except (ValueError, TypeError, OverflowError) as error:
                raise self._make_input_error("`data` is not an array of numbers") from error
            if values.ndim > 1 and list(values.shape) != tensor.shape:
                raise self._make_input_error(
                    f"`data` has shape {list(values.shape)}; expected shape {tensor.shape}"
                )
        try:
            return values.reshape(tensor.shape)
        except ValueError as error:
            raise self._make_input_error(
                f"`data` has {values.size} values; expected {element_count}"
            ) from error

    def to_file_bytes(self) -> bytes:
        """Decode the input tensor as one BYTES element."""
        tensor = self.input
        if tensor.datatype != "BYTES" or math.prod(tensor.shape) != 1:
            raise self._make_input_error(
                f"the tensor is {tensor.datatype} {tensor.shape}; expected BYTES [1]"
            )
        match tensor.data:
            case [str(text)] | [[str(text)]]:
                return text.encode(errors="replace")
            case None if (
                int.from_bytes(self.binary_data[:4], "little") == len(self.binary_data) - 4
            ):
                return bytes(self.binary_data[4:])
        raise self._make_input_error(
            "the tensor data is neither one string nor one element with a 4-byte length prefix"
        )


def _decompress_body(body: bytes, encoding: str, max_bytes: int) -> bytes:
    if encoding == "identity":
        return body
    remedy = "Send the body uncompressed, or with gzip or deflate."
    if encoding not in ("gzip", "deflate"):
        raise BadInputError(f"Content-Encoding is {encoding}", remedy=remedy)
    decompressor = zlib.decompressobj(GZIP_OR_ZLIB_WBITS)
    decompressed_bytes = bytearray()
    try:
        for start in range(0, len(body), COMPRESSED_CHUNK_BYTES):
            if decompressor.eof or len(decompressed_bytes) > max_bytes:
                break
            require_memory(len(body) + 2 * len(decompressed_bytes))
            decompressed_bytes += decompressor.decompress(
                body[start : start + COMPRESSED_CHUNK_BYTES]
            )
    except zlib.error as error:
        raise BadInputError(f"the body is not {encoding}: {error}", remedy=remedy) from error
    if len(decompressed_bytes) > max_bytes:
        raise TooLargeError(
            f"the decompressed body exceeds the limit of {max_bytes:,} bytes",
            remedy="Send a smaller body.",
        )
    if not decompressor.eof:
        raise BadInputError(f"the {encoding} body is truncated", remedy=remedy)
    return bytes(decompressed_bytes)


def parse_infer_request(
    body: bytes, headers: Mapping[str, str], max_bytes: int
) -> ParsedInferRequest:
    """Decompress `body` to at most `max_bytes`, and split it into JSON and binary data.

    The names in `headers` are in lower case.
    """
    body = _decompress_body(body, headers.get("content-encoding", "identity").lower(), max_bytes)
    length_header = headers.get(JSON_LENGTH_HEADER.lower(), str(len(body)))
    if (
        not length_header.isdecimal()
        or len(length_header) > 12
        or (json_length := int(length_header)) > len(body)
    ):
        raise BadInputError(
            f"{JSON_LENGTH_HEADER} is {length_header[:20]!r}; expected 0 to {len(body)}",
            remedy=f"Set {JSON_LENGTH_HEADER} to the length of the JSON in bytes.",
        )
    if json_length > MAX_JSON_BYTES:
        raise TooLargeError(
            f"the JSON has {json_length:,} bytes; the limit is {MAX_JSON_BYTES:,}",
            remedy="Send the tensor as binary data.",
        )
    with hold_memory(2 * len(body)):  # a `file` tensor is copied
        require_text_memory(json_length, JSON_EXPANSION)
    request = parse_json(InferRequest, body[:json_length], "request body", TENSOR_REMEDY)
    for named_tensor in (*request.inputs, *(request.outputs or ())):
        for parameter_name in UNSUPPORTED_PARAMETERS:
            if getattr(named_tensor.parameters, parameter_name, None):
                raise BadInputError(
                    f"`{parameter_name}` is not supported", remedy=f"Omit `{parameter_name}`."
                )
    (tensor,) = request.inputs
    binary_data = memoryview(body)[json_length:]
    binary_size = tensor.parameters.binary_data_size
    if (tensor.data is None) == (binary_size is None):
        raise BadInputError(
            "an input requires either `data` or `binary_data_size`",
            remedy="Set exactly one of `data` and `binary_data_size`.",
        )
    if (binary_size or 0) != len(binary_data):
        raise BadInputError(
            f"{len(binary_data)} bytes follow the JSON; `binary_data_size` is {binary_size or 0}",
            remedy=f"Check `binary_data_size` and {JSON_LENGTH_HEADER}.",
        )
    return ParsedInferRequest(request, binary_data)


def encode_output_tensor(
    output_name: str, datatype: str, values: ndarray | Sequence[str], is_binary: bool
) -> tuple[Tensor, bytes]:
    """Return the tensor's JSON entry and its binary payload, which is empty unless `is_binary`."""
    if isinstance(values, ndarray):
        array = values.astype(NUMERIC_DTYPES[datatype])
        shape = list(array.shape)
        data = array.ravel().tolist()
        payload = array.tobytes()
    else:
        shape = [len(values)]
        data = list(values)
        encoded_values = map(str.encode, values)
        payload = b"".join(
            len(encoded_value).to_bytes(4, "little") + encoded_value
            for encoded_value in encoded_values
        )
    if is_binary:
        parameters = TensorParameters(binary_data_size=len(payload))
        return Tensor(
            name=output_name, shape=shape, datatype=datatype, parameters=parameters
        ), payload
    return Tensor(name=output_name, shape=shape, datatype=datatype, data=data), b""
