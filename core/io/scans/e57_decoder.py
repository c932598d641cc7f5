"""Subprocess that decodes the fields of an E57 file's scans to stdout, as float64 rows.

libE57Format holds the GIL while it reads, and leaks memory on each corrupt file, so it does not
run in the service's process.
"""

import json
import sys
from contextlib import closing

import numpy as np
from pye57 import libe57

CHUNK_POINT_COUNT = 100_000


def write_fields(path: str, requests: list[tuple[int, list[str]]]) -> None:
    """Write the rows of each (scan index, field names) in `requests` from the file at `path`."""
    with closing(libe57.ImageFile(path, "r")) as file:
        for scan_index, field_names in requests:
            points = file.root()["data3D"][scan_index]["points"]
            buffers = libe57.VectorSourceDestBuffer()
            fields = np.empty((len(field_names), CHUNK_POINT_COUNT))
            for field_name, field in zip(field_names, fields, strict=True):
                buffers.append(
                    libe57.SourceDestBuffer(file, field_name, field, CHUNK_POINT_COUNT, True, True)
                )
            with closing(points.reader(buffers)) as reader:
                while point_count := reader.read():
                    sys.stdout.buffer.write(fields[:, :point_count].T.tobytes())


if __name__ == "__main__":
    try:
        write_fields(sys.argv[1], json.load(sys.stdin))
    except libe57.E57Exception as error:
        sys.exit(str(error).strip().partition("\n")[0])
