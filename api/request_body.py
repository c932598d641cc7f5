"""Parsing of request options (query, form or JSON) and of uploaded files, with size limits.

FastAPI's `Form` and `UploadFile` parameters accept neither a raw body nor options from several
sources. Starlette's RequestBodyLimitMiddleware responds in plain text, not with a problem document.
"""

import io
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from typing import Any, BinaryIO, cast, get_origin

from fastapi import HTTPException, Request
from pydantic import BaseModel, RootModel, ValidationError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.types import Message

from coteach3d.api.option_fields import merge_fields
from coteach3d.api.spooling import SpoolBudget, check_disk_space
from coteach3d.core.errors import BadInputError, ErrorCode, TooLargeError
from coteach3d.core.io.labels.schema import (
    format_validation_errors,
    parse_json,
    reject_duplicate_keys,
)
from coteach3d.core.io.limits import MAX_UPLOAD_BYTES
from coteach3d.core.schemas.media_types import JSON_MEDIA_TYPE

MAX_OPTIONS_BODY_BYTES = 1 << 20
MULTIPART_MEDIA_TYPE = "multipart/form-data"
FORM_MEDIA_TYPE = "application/x-www-form-urlencoded"
OPENAPI_REMEDY = "GET /openapi.json describes each endpoint."
REQUEST_BODY_NAME = "request body"


_spool_budget = SpoolBudget()


class _MultiPartParser(MultiPartParser):
    """A parser that limits the total size of the text fields, not only the size of each."""

    _field_bytes = 0

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._current_part.file is None:
            self._field_bytes += end - start
            if self._field_bytes > MAX_OPTIONS_BODY_BYTES:
                raise MultiPartException(
                    f"the form's text fields exceed the limit of {MAX_OPTIONS_BODY_BYTES:,} bytes"
                )
        super().on_part_data(data, start, end)


@dataclass(frozen=True, slots=True)
class Upload:
    name: str
    content: BinaryIO
    validation_upload: "Upload | None" = None

    @property
    def size_bytes(self) -> int:
        """The size of `content`. Reading it rewinds `content`."""
        size_bytes = self.content.seek(0, io.SEEK_END)
        self.content.seek(0)
        return size_bytes


@dataclass(frozen=True, slots=True)
class S3Source:
    """The s3:// URLs of a dataset and of its optional validation dataset."""

    url: str
    validation_url: str | None


def _make_upload(part: UploadFile, validation_upload: Upload | None = None) -> Upload:
    return Upload(part.filename or "file", part.file, validation_upload)


def _get_content_length(request: Request) -> int:
    """Return the declared size of the body, or 0 if there is none."""
    return int(request.headers.get("content-length", 0))


def limit_body_size(request: Request, max_bytes: int) -> Request:
    """Wrap `request` so that a body larger than `max_bytes` raises TooLargeError.

    Content-Length is checked immediately, and a chunked body as it arrives.
    """
    size_error = TooLargeError(
        f"the request body exceeds this endpoint's limit of {max_bytes:,} bytes",
        remedy="Send a smaller body.",
    )
    if _get_content_length(request) > max_bytes:
        raise size_error
    received_bytes = 0

    async def receive_message() -> Message:
        nonlocal received_bytes
        message = await request.receive()
        previous_bytes = received_bytes
        received_bytes += len(message.get("body", b""))
        if received_bytes > max_bytes:
            raise size_error
        check_disk_space(previous_bytes, received_bytes)
        return message

    return Request(request.scope, receive_message)


def _get_media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _merge_fields(
    model_type: type[BaseModel],
    request: Request,
    body_fields: Iterable[tuple[str, Any]],
    dataset_field_names: Collection[str] = (),
) -> dict[str, Any]:
    """Merge the query parameters with `body_fields`. Only a list option may have several values."""
    model_fields = model_type.model_fields
    return merge_fields(
        (*request.query_params.multi_items(), *body_fields),
        (*model_fields, *dataset_field_names),
        [name for name, field in model_fields.items() if get_origin(field.annotation) is list],
    )


def get_source_field_names(with_validation: bool) -> tuple[str, ...]:
    """Return the names of the fields that `pop_s3_source` reads."""
    return ("source", "validation") if with_validation else ("source",)


def validate_options[Options: BaseModel](
    model_type: type[Options], fields: dict[str, Any], file_name: str | None = None
) -> Options:
    """Validate `fields` as `model_type`. On failure, raise a BadInputError for `file_name`."""
    try:
        return model_type.model_validate(fields)
    except ValidationError as error:
        raise BadInputError(
            format_validation_errors(error.errors()),
            file=file_name,
            remedy=OPENAPI_REMEDY,
            code=ErrorCode.INVALID_OPTION,
        ) from error


def parse_json_fields(json_bytes: bytes, file_name: str) -> dict[str, Any]:
    reject_duplicate_keys(json_bytes, file_name)
    return parse_json(
        RootModel[dict[str, Any]], json_bytes, file_name, "Send the options as one JSON object."
    ).root


def pop_s3_source(fields: dict[str, Any], with_validation: bool) -> S3Source:
    """Remove `source`, and `validation` if `with_validation`, from `fields` and return them."""
    source_url = fields.pop("source", None)
    validation_url = fields.pop("validation", None) if with_validation else None
    if not isinstance(source_url, str) or not isinstance(validation_url, str | None):
        raise BadInputError(
            "the request has no file named `file`, and no URL as its `source`",
            remedy="Send the dataset as the multipart field `file`, "
            "or set `source` to s3://BUCKET/PATH.",
        )
    return S3Source(source_url, validation_url)


async def _read_fields(
    request: Request, model_type: type[BaseModel], source_names: Collection[str] = ()
) -> dict[str, Any]:
    request = limit_body_size(request, MAX_OPTIONS_BODY_BYTES)
    body = (await request.body()).strip() or b"{}"
    is_json = body.startswith(b"{")  # `curl -d` sends JSON with the form media type
    if _get_media_type(request) in (MULTIPART_MEDIA_TYPE, FORM_MEDIA_TYPE) and not is_json:
        async with request.form(max_files=0) as form:
            return _merge_fields(model_type, request, form.multi_items(), source_names)
    body_fields = parse_json_fields(body, REQUEST_BODY_NAME)
    return _merge_fields(model_type, request, body_fields.items(), source_names)


async def read_options[Options: BaseModel](request: Request, model_type: type[Options]) -> Options:
    """Read and validate the options of a request that has no file."""
    return validate_options(model_type, await _read_fields(request, model_type))


@asynccontextmanager
async def _read_multipart_form(request: Request, max_files: int) -> AsyncIterator[FormData]:
    """Yield the form of `request`, which may have `max_files` files. They are closed on exit."""
    with _spool_budget.reserve_buffer(_get_content_length(request), max_files) as spool_bytes:
        try:
            async with aclosing(request.stream()) as stream:
                parser = _MultiPartParser(request.headers, stream, max_files=max_files)
                parser.spool_max_size = spool_bytes  # `Request.form` has no parameter for it
                form = await parser.parse()
        except MultiPartException as error:
            raise HTTPException(400, error.message) from error
        try:
            yield form
        finally:
            await form.close()


@asynccontextmanager
async def read_raw_body(request: Request) -> AsyncIterator[Upload]:
    """Yield the whole body of `request` as a file, which is closed on exit."""
    with _spool_budget.reserve_buffer(_get_content_length(request)) as spool_bytes:
        # Once the file is on disk, UploadFile writes and closes it on a thread.
        body = UploadFile(cast(BinaryIO, SpooledTemporaryFile(spool_bytes)))  # noqa: SIM115
        try:
            async for chunk in request.stream():
                await body.write(chunk)
            await body.seek(0)
            suffix = ".json" if _get_media_type(request) == JSON_MEDIA_TYPE else ""
            yield Upload(REQUEST_BODY_NAME + suffix, body.file)
        finally:
            await body.close()


@asynccontextmanager
async def _read_parts(
    request: Request, with_validation: bool = False
) -> AsyncIterator[tuple[list[tuple[str, Any]], Upload | None]]:
    """Yield the option fields and the upload: a form's `file` part, or else the whole body."""
    if _get_media_type(request) == MULTIPART_MEDIA_TYPE:
        async with _read_multipart_form(request, max_files=1 + with_validation) as form:
            file_part, validation_part = (
                part if isinstance(part := form.get(field_name), UploadFile) else None
                for field_name in ("file", "validation")
            )
            upload_parts = (file_part, file_part and validation_part)
            form_fields = [
                (field_name, value)
                for field_name, value in form.multi_items()
                if value not in upload_parts
            ]
            validation_upload = _make_upload(validation_part) if validation_part else None
            upload = _make_upload(file_part, validation_upload) if file_part else None
            yield form_fields, upload
        return
    async with read_raw_body(request) as upload:
        yield [], upload


@asynccontextmanager
async def read_upload[Options: BaseModel](
    request: Request, model_type: type[Options], max_bytes: int
) -> AsyncIterator[tuple[Options, Upload]]:
    """Yield the validated options and the uploaded file, which is closed on exit."""
    async with _read_parts(limit_body_size(request, max_bytes)) as (form_fields, upload):
        if upload is None:
            raise BadInputError(
                "the form has no file named `file`",
                remedy="Send the file as the multipart field `file`, or as the whole body.",
            )
        yield validate_options(model_type, _merge_fields(model_type, request, form_fields)), upload


def _reject_dataset_fields(fields: dict[str, Any]) -> None:
    """Raise BadInputError if the `fields` that accompany an uploaded dataset name another one."""
    if "source" in fields:
        raise BadInputError(
            "the request has both a file and a `source`", remedy="Send either `file` or `source`."
        )
    for field_name in ("file", "validation"):
        if field_name in fields:
            raise BadInputError(
                f"`{field_name}` is set twice, or is text beside an uploaded dataset",
                remedy=f"Send `{field_name}` once, as a file: curl -F {field_name}=@PATH.",
                code=ErrorCode.INVALID_OPTION,
            )


def _is_options_body(upload: Upload) -> bool:
    """Return whether a raw body is empty or JSON, which `curl -d` sends without its media type.

    A zip is never empty and never starts with a brace.
    """
    first_byte = upload.content.read(1)
    upload.content.seek(0)
    return upload.name == REQUEST_BODY_NAME and first_byte in (b"", b"{")


@asynccontextmanager
async def read_dataset_request[Options: BaseModel](
    request: Request, model_type: type[Options], with_validation: bool
) -> AsyncIterator[tuple[Options, Upload | S3Source]]:
    """Yield the validated options and the dataset: an uploaded file, or the URL in `source`."""
    source_names = get_source_field_names(with_validation)
    if _get_media_type(request) == JSON_MEDIA_TYPE:
        fields = await _read_fields(request, model_type, source_names)
    else:
        request = limit_body_size(request, MAX_UPLOAD_BYTES)
        async with _read_parts(request, with_validation) as (body_fields, upload):
            if upload and _is_options_body(upload):
                json_bytes = upload.content.read(MAX_OPTIONS_BODY_BYTES) or b"{}"
                body_fields = list(parse_json_fields(json_bytes, REQUEST_BODY_NAME).items())
                upload = None
            fields = _merge_fields(model_type, request, body_fields, ("file", *source_names))
            if upload:
                _reject_dataset_fields(fields)
                yield validate_options(model_type, fields), upload
                return
    s3_source = pop_s3_source(fields, with_validation)
    yield validate_options(model_type, fields), s3_source
