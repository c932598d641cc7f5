"""Data from a version's ancestors: check sets for the gate, and training scans for replay."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from coteach3d.core.data.scene_builder import SceneBuilder, load_scenes
from coteach3d.core.data.scenes import SceneSet, memory_map_scenes
from coteach3d.core.data.serialization import load_scene_file
from coteach3d.core.errors import NotFoundError
from coteach3d.core.evaluation.gate import Ancestor
from coteach3d.core.jobs.options import TrainingOptions, parse_job_options
from coteach3d.core.model.serialization import parse_manifest
from coteach3d.core.registry import check_sets, generated_labels, jobs, versions
from coteach3d.core.registry.db.schema import CheckSet, Version
from coteach3d.core.registry.storage import files
from coteach3d.core.starter import build as starter
from coteach3d.core.weak_labels.labels import load_weak_labels
from coteach3d.core.weak_labels.train_set import filter_trainable_scans
from coteach3d.worker.context import JobContext

ScanKey = tuple[str | None, str]  # (dataset SHA-256, scan name)


class Lineage:
    """Version `parent_version_number` and its ancestors."""

    def __init__(self, context: JobContext, parent_version_number: int) -> None:
        self._context = context
        self._registry = context.registry
        self._parent_version_number = parent_version_number

    def _fetch_versions(self) -> Sequence[Version]:
        """Query the lineage, uncached, since a check set may be deleted while the job runs."""
        with self._registry.read_transaction() as db:
            return versions.get_lineage(db, versions.get_version(db, self._parent_version_number))

    def _load_check_set(self, version: Version, check_set: CheckSet) -> SceneSet:
        """Read the scenes of `check_set`, or simulate them if it is the starter's."""
        if check_set.file:
            remedy = (
                f"Restore the file from a backup, or delete version {version.version}'s check set."
            )
            content = files.read_verified_file(self._registry.store, check_set.file, remedy)
            return load_scene_file(content)
        preprocessing = parse_manifest(version.manifest).preprocessing
        samples = starter.simulate_check_scans(version.classes)
        scene_set, _ = load_scenes(
            samples, version.classes, preprocessing, False, self._registry.scratch_directory
        )
        return scene_set

    def load_ancestors(self) -> list[Ancestor]:
        """Return each version with its check sets and its model loader, newest first."""
        return [
            Ancestor(
                version.version,
                version.classes,
                partial(self._context.load_version_model, version) if version.file else None,
                [
                    self._load_check_set(version, check_set)
                    for check_set in check_sets.list_retained_check_sets(version)
                ],
            )
            for version in self._fetch_versions()
        ]

    def load_replay_sets(self, warnings: list[str]) -> Iterator[SceneSet]:
        """Yield each version's training scenes. Append to `warnings` for each that is missing."""
        lineage_versions = self._fetch_versions()
        # Several jobs may share a dataset. A scan that any of them excluded stays excluded.
        excluded_scans = {
            (version.dataset, scan_name)
            for version in lineage_versions
            for check_set in version.check_sets
            for scan_name in check_set.set_aside
        }
        job = self._context.job
        read_counts = Counter(version.dataset for version in lineage_versions)
        read_counts.update([job.dataset, job.validation])
        for version in lineage_versions:
            if read_counts[version.dataset] > 1:
                self._context.datasets.enable_cache(version.dataset)
            if version.job and version.dataset:
                try:
                    yield self._load_train_set(
                        version, version.job, version.dataset, excluded_scans
                    )
                except (NotFoundError, files.CorruptFileError) as error:
                    warnings.append(f"version {version.version}'s scans are not replayed: {error}")

    def _load_train_set(
        self, version: Version, job_id: str, dataset_sha256: str, excluded_scans: set[ScanKey]
    ) -> SceneSet:
        """Read a dataset as job `job_id` did, without `excluded_scans`."""
        with self._registry.read_transaction() as db:
            job = jobs.get_job(db, job_id)
        options = parse_job_options(job)
        assert isinstance(options, TrainingOptions), "only training gives a version a dataset"
        class_names = options.get_labelled_classes(job)
        preprocessing = parse_manifest(version.manifest).preprocessing
        builder = SceneBuilder(class_names, preprocessing, training=True)
        samples = self._context.datasets.read_scans(dataset_sha256, options)
        if options.supervision == "2d":
            if not (content := generated_labels.load_generated_labels(self._registry, job_id)):
                raise NotFoundError(f"the generated labels of job {job_id} were deleted")
            samples = filter_trainable_scans(load_weak_labels(content), samples)
        scenes = (
            scene
            for scene in builder.build_scenes(samples)
            if (dataset_sha256, scene.name) not in excluded_scans
        )
        return SceneSet(class_names, memory_map_scenes(scenes, self._registry.scratch_directory))
