"""The checksum of a model file. The client uses this module, so it must not import torch.

A safetensors file is an 8-byte header length, a JSON header, and the tensors. The header's first
metadata entry is the SHA-256 of all bytes of the file other than the 64 digits of that entry.
"""

import hashlib
import json
from typing import Any

METADATA_KEY = "coteach3d"  # holds the manifest
CHECKSUM_KEY = "sha256"
LENGTH_BYTES = 8
HEADER_ALIGNMENT_BYTES = 8
DIGEST_LENGTH = 64
_DIGEST_START = LENGTH_BYTES + len(f'{{"__metadata__":{{"{CHECKSUM_KEY}":"')
_DIGEST_END = _DIGEST_START + DIGEST_LENGTH


def get_header_length(file_content: bytes) -> int:
    return int.from_bytes(file_content[:LENGTH_BYTES], "little")


def read_header(file_content: bytes) -> dict[str, Any]:
    """Parse the header of `file_content`. safetensors reads metadata only from a path."""
    return json.loads(file_content[LENGTH_BYTES : LENGTH_BYTES + get_header_length(file_content)])


def _lacks_checksum(header: dict[str, Any]) -> bool:
    """Return whether the manifest is the only metadata, as in files of commit e42b367.

    Any other key counts as a checksum, so a file with a corrupt CHECKSUM_KEY is still verified.
    """
    return list(header["__metadata__"]) == [METADATA_KEY]


def _compute_digest(file_content: bytes | bytearray) -> bytes:
    content_view = memoryview(file_content)
    digest = hashlib.sha256(content_view[:_DIGEST_START])
    digest.update(content_view[_DIGEST_END:])
    return digest.hexdigest().encode()


def add_checksum(file_content: bytes) -> bytes:
    """Return the model file `file_content` with a checksum, or unchanged if it has one."""
    header = read_header(file_content)
    if not _lacks_checksum(header):
        return file_content
    metadata = {CHECKSUM_KEY: "0" * DIGEST_LENGTH} | header.pop("__metadata__")
    header_json = json.dumps({"__metadata__": metadata} | header, separators=(",", ":")).encode()
    header_json += b" " * (-len(header_json) % HEADER_ALIGNMENT_BYTES)
    content = bytearray(len(header_json).to_bytes(LENGTH_BYTES, "little") + header_json)
    content += memoryview(file_content)[LENGTH_BYTES + get_header_length(file_content) :]
    content[_DIGEST_START:_DIGEST_END] = _compute_digest(content)
    return bytes(content)


def verify_checksum(file_content: bytes) -> None:
    """Raise ValueError if `file_content` has a checksum that does not match its content."""
    if _lacks_checksum(read_header(file_content)):
        return
    if file_content[_DIGEST_START:_DIGEST_END] != _compute_digest(file_content):
        raise ValueError("it fails its checksum, so it was corrupted or modified after its export")
