"""Validation of job requests and their datasets, before queueing, with no writes."""

from collections.abc import Callable
from dataclasses import replace

from coteach3d.api.request_body import Upload
from coteach3d.api.schemas.requests import (
    DatasetRequest,
    IncrementRequest,
    RetireRequest,
    TrainBaseRequest,
)
from coteach3d.core.errors import BadInputError, ErrorCode
from coteach3d.core.jobs.options import (
    FULL_CHECK_KEY,
    DatasetJobOptions,
    RetirementOptions,
    TrainBaseOptions,
    TrainingOptions,
)
from coteach3d.core.model.factory import PRESETS, build_meta_detector
from coteach3d.core.model.serialization import parse_manifest, read_manifest
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from coteach3d.core.registry import activations, check_sets, versions
from coteach3d.core.registry.db.schema import Job, Version
from coteach3d.core.registry.registry import Registry
from coteach3d.core.schemas.jobs import JobKind
from coteach3d.core.schemas.option_names import check_option_names
from coteach3d.core.starter import read_starter_file
from coteach3d.core.validation.uploads import (
    CheckResult,
    DatasetRequirements,
    prefix_validation_errors,
    prefix_validation_warnings,
)

# Returns None if it leaves part of the check to the job. A dry run's collects errors.
type DatasetValidator = Callable[[Upload, DatasetRequirements], CheckResult | None]
FULL_CHECK_REASON = "the dataset is checked in full when the job starts"


def _attach_options(
    job: Job, options: DatasetJobOptions | RetirementOptions, is_checked: bool = True
) -> Job:
    job.options = options.model_dump(mode="json")
    if not is_checked:
        job.options[FULL_CHECK_KEY] = True
        job.reason = FULL_CHECK_REASON
    return job


def _validate_training_job(
    job: Job,
    options: TrainingOptions,
    upload: Upload,
    requirements: DatasetRequirements,
    validation_classes: list[str],
    validate_dataset: DatasetValidator,
) -> Job:
    """Validate the datasets in `upload`, and set the steps, warnings and options of `job`."""
    result = validate_dataset(upload, requirements)
    job.warnings = [*(job.warnings or ()), *(result.warnings if result else ())]
    job.steps = options.recipe.steps
    # With 2D supervision, the default step count depends on the worker's weak labels.
    if result and not requirements.with_views:
        init_source = options.get_init_source(job)
        job.steps = options.recipe.resolve_defaults(result.scene_count, init_source).steps
    is_checked = result is not None
    if upload.validation_upload:
        validation_requirements = replace(
            requirements, class_names=validation_classes, for_training=False, with_views=False
        )
        with prefix_validation_errors():
            validation_result = validate_dataset(upload.validation_upload, validation_requirements)
        if validation_result:
            job.warnings += prefix_validation_warnings(validation_result.warnings)
        else:
            is_checked = False
    return _attach_options(job, options, is_checked)


def _get_version(registry: Registry, version_number: int | None) -> Version:
    """Return version `version_number`, or the active version if it is None."""
    with registry.read_transaction() as db:
        if version_number is None:
            return activations.get_active_version(db)
        return versions.get_version(db, version_number)


def validate_increment_job(
    registry: Registry,
    request: IncrementRequest,
    upload: Upload,
    validate_dataset: DatasetValidator,
) -> Job:
    parent_version = _get_version(registry, request.parent)
    options = request.to_job_options()
    target_classes, labelled_classes = options.resolve_class_names(parent_version, request.classes)
    manifest = parse_manifest(parent_version.manifest)
    supported_targets = build_meta_detector(manifest.architecture).distillation_targets
    check_option_names(
        options.recipe.distillation.targets, supported_targets, "distillation target"
    )
    job = Job(kind=JobKind.INCREMENTAL, classes=request.classes, parent=request.parent)
    with registry.read_transaction() as db:
        uncovered_classes = [
            class_name
            for class_name in check_sets.find_uncovered_classes(db, parent_version)
            if class_name not in labelled_classes
        ]
    if uncovered_classes and not upload.validation_upload:
        job.warnings = [
            f"no check set contains {', '.join(uncovered_classes)}, so the gate will not promote "
            "this version; send a `validation` dataset with these classes"
        ]
    all_classes = list(dict.fromkeys(parent_version.classes + target_classes))
    with_views = options.supervision == "2d"
    requirements = DatasetRequirements(
        options.to_dataset_options(),
        job.classes if with_views else labelled_classes,
        for_training=True,
        preprocessing=manifest.preprocessing,
        warn_about_small_classes=True,
        with_views=with_views,
        use_provided_boxes=options.uses_provided_2d_boxes,
    )
    return _validate_training_job(job, options, upload, requirements, all_classes, validate_dataset)


def validate_retirement_job(registry: Registry, request: RetireRequest) -> Job:
    options = request.to_job_options()
    options.validate_parent(_get_version(registry, request.parent))
    return _attach_options(
        Job(kind=JobKind.INCREMENTAL, classes=[], parent=request.parent), options
    )


def _resolve_initial_weights(
    registry: Registry, request: TrainBaseRequest, job: Job, options: TrainBaseOptions
) -> PreprocessingConfig:
    """Record the detector, preset and initial weights in `job` and `options`.

    Return the preset's default preprocessing.
    """
    options.detector = request.detector or "votenet"
    options.preset = request.preset or "small"
    if request.init != "scratch":
        if isinstance(request.init, int):
            job.parent = request.init
            manifest = parse_manifest(_get_version(registry, request.init).manifest)
        else:
            manifest = read_manifest(read_starter_file())
        detector = manifest.architecture["detector"]
        preset = manifest.preset
        if request.detector in (None, detector) and request.preset in (None, preset):
            options.detector = detector
            options.preset = preset
            options.from_starter = job.parent is None
        elif request.init is not None:
            raise BadInputError(
                f"the weights of init={request.init} fit only detector {detector}, preset {preset}",
                remedy="Omit `detector` and `preset`, or use init=scratch.",
                code=ErrorCode.INCOMPATIBLE_INIT,
            )
    return PRESETS[options.detector, options.preset][1]


def validate_base_job(
    registry: Registry,
    request: TrainBaseRequest,
    upload: Upload,
    validate_dataset: DatasetValidator,
) -> Job:
    job = Job(kind=JobKind.BASE, classes=request.classes)
    options = request.to_job_options()
    preprocessing = _resolve_initial_weights(registry, request, job, options)
    # The worker chooses the resolution from the class sizes, so no class is too small yet.
    requirements = DatasetRequirements(
        options.to_dataset_options(),
        job.classes,
        for_training=True,
        preprocessing=preprocessing,
        warn_about_small_classes=False,
    )
    return _validate_training_job(job, options, upload, requirements, job.classes, validate_dataset)


def validate_evaluation_job(
    registry: Registry,
    version_number: int,
    request: DatasetRequest,
    upload: Upload,
    validate_dataset: DatasetValidator,
) -> Job:
    version = _get_version(registry, version_number)
    options = request.to_job_options()
    job = Job(kind=JobKind.EVALUATION, classes=version.classes, parent=version_number)
    requirements = DatasetRequirements(
        options.to_dataset_options(),
        job.classes,
        for_training=False,
        preprocessing=parse_manifest(version.manifest).preprocessing,
    )
    if result := validate_dataset(upload, requirements):
        job.steps, job.warnings = result
    return _attach_options(job, options, is_checked=result is not None)
