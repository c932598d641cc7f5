"""The route that downloads the 3D labels that a job generated from images."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from coteach3d.api.state import AppStateDep
from coteach3d.core.errors import ConflictError, NotFoundError
from coteach3d.core.jobs.options import IncrementOptions, parse_job_options
from coteach3d.core.registry import datasets, generated_labels, jobs
from coteach3d.core.registry.db.schema import UNFINISHED_STATUSES
from coteach3d.core.schemas.choices import LabelFormat
from coteach3d.core.schemas.media_types import ZIP_MEDIA_TYPE
from coteach3d.core.weak_labels.export import export_labelled_dataset
from coteach3d.core.weak_labels.labels import load_weak_labels

router = APIRouter(tags=["jobs"])

CHUNK_BYTES = 1 << 20


@router.get(
    "/jobs/{id}/labels",
    response_class=StreamingResponse,
    responses={200: {"content": {ZIP_MEDIA_TYPE: {}}}},
)
def download_labels(
    id: str, state: AppStateDep, format: LabelFormat = "coteach3d"
) -> StreamingResponse:
    """Download a supervision=2d job's scans and generated 3D boxes, as a dataset to correct."""
    registry = state.registry
    with registry.read_transaction() as db:
        job = jobs.get_job(db, id)
    options = parse_job_options(job)
    label_file = generated_labels.load_generated_labels(registry, id)
    labels = load_weak_labels(label_file) if label_file else None
    if not (isinstance(options, IncrementOptions) and labels and labels.finished and job.dataset):
        generates_labels = isinstance(options, IncrementOptions) and options.supervision == "2d"
        if generates_labels and job.status in UNFINISHED_STATUSES:
            raise ConflictError(
                f"job {id} has not generated its labels yet",
                remedy="Retry after the job's `labelling` phase.",
            )
        raise NotFoundError(
            f"job {id} has no generated labels",
            remedy="Only supervision=2d generates labels, which are deleted with the dataset.",
        )
    with (
        datasets.open_dataset_archive(registry, job.dataset) as archive,
        TemporaryDirectory(dir=registry.scratch_directory) as directory,
    ):
        zip_path = Path(directory, "labels.zip").resolve()
        task = partial(
            export_labelled_dataset, archive, options.to_dataset_options(), labels, zip_path, format
        )
        state.task_pool.run_task(task, input_bytes=0)
        size_bytes = zip_path.stat().st_size
        zip_file = zip_path.open("rb")  # stays readable after the directory is deleted

    def read_chunks() -> Iterator[bytes]:
        with zip_file:
            yield from iter(partial(zip_file.read, CHUNK_BYTES), b"")

    disposition = f'attachment; filename="labels-{job.id}.zip"'
    headers = {"Content-Disposition": disposition, "Content-Length": str(size_bytes)}
    return StreamingResponse(read_chunks(), media_type=ZIP_MEDIA_TYPE, headers=headers)
