"""Checks of the device, the kernels, graph replay and training."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from coteach3d.cli.doctor.results import CheckResult, make_failure, run_check
from coteach3d.core.inference.engine import Engine
from coteach3d.core.model.factory import create_untrained_model
from coteach3d.core.model.model import Model
from coteach3d.core.model.serialization import load_model
from coteach3d.core.ops.backends import is_reference_backend
from coteach3d.core.ops.cuda_graphs import supports_cuda_graphs
from coteach3d.core.ops.devices import choose_device, configure_device, get_cpu_fallback_reason
from coteach3d.core.ops.gpu_diagnosis import get_driver_version
from coteach3d.core.schemas.choices import DetectorName
from coteach3d.core.settings import Settings
from coteach3d.core.starter import read_starter_file
from coteach3d.core.training.config import TrainingConfig
from coteach3d.core.verification.detection import verify_detection
from coteach3d.core.verification.operators import Comparison
from coteach3d.core.verification.report import VerificationReport
from coteach3d.core.verification.training import verify_training

PLAIN_REMEDY = "Set COTEACH3D_KERNELS=plain, which is much slower, and report this output."
TRITON_REMEDY = (
    "Triton needs compute capability 7.5, a C compiler (gcc) and Python's headers. Install what "
    "is missing, or set COTEACH3D_KERNELS=plain, which is much slower."
)
DEVICE_REMEDY = "Set COTEACH3D_DEVICE=cpu, and report this output."
# Together with the starter, a VoteNet, they call every operator.
OTHER_DETECTORS: tuple[DetectorName, ...] = ("3detr", "cagroup3d")


def _describe_gpu(device: torch.device) -> str:
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    major, minor = torch.cuda.get_device_capability(device)
    return (
        f"{device}: {torch.cuda.get_device_name(device)}, compute capability {major}.{minor}, "
        f"{free_bytes / 2**30:.1f} of {total_bytes / 2**30:.1f} GiB free"
    )


def _check_device(device: torch.device, settings: Settings) -> Iterator[CheckResult]:
    if device.type == "cpu":
        if fault := get_cpu_fallback_reason(settings.device):
            detail = f"cpu, although a GPU is present: {fault.cause}"
            yield CheckResult("device", "warning", detail, fault.remedy)
        else:
            yield CheckResult("device", "ok", f"cpu, {torch.get_num_threads()} threads")
        yield CheckResult("driver", "skipped", "the device is the CPU")
        return

    def check_training_devices() -> str:
        device_indices = range(device.index or 0, (device.index or 0) + settings.training_processes)
        return "; ".join(_describe_gpu(choose_device(f"cuda:{index}")) for index in device_indices)

    yield run_check("device", check_training_devices, DEVICE_REMEDY)
    version_text = (
        f"{get_driver_version() or 'version unknown'}; torch uses CUDA {torch.version.cuda}"
    )
    yield CheckResult("driver", "ok", version_text)


def _create_untrained_model(detector_name: DetectorName, starter: Model) -> Model:
    model = replace(create_untrained_model(detector_name, "small"), classes=starter.classes[:2])
    model.detector.add_classes(model.classes)
    model.detector.to(starter.device).train(False)
    return model


def _summarize_comparisons(check_name: str, comparisons: Sequence[Comparison]) -> CheckResult:
    worst_comparison = max(comparisons, key=lambda comparison: comparison.error)
    if worst_comparison.passed:
        return CheckResult(check_name, "ok", worst_comparison.format_result())
    return CheckResult(check_name, "failed", worst_comparison.format_result(), PLAIN_REMEDY)


def _check_models(device: torch.device) -> Iterator[CheckResult]:
    detection_reports: list[VerificationReport] = []
    training_reports: list[VerificationReport] = []
    models: list[Model] = []

    def check_detection() -> str:
        starter = load_model(read_starter_file(), device)
        models.append(starter)
        models.extend(
            _create_untrained_model(detector_name, starter) for detector_name in OTHER_DETECTORS
        )
        detection_reports.extend(verify_detection(Engine(model)) for model in models)
        return f"ran the starter, {' and '.join(OTHER_DETECTORS)} on a simulated scan"

    def check_training() -> str:
        for model in models:
            new_class = replace(model.classes[0], name="new class")
            training_reports.append(
                verify_training(model, [new_class], TrainingConfig(method="sdcot++"))
            )
        return "ran sdcot++ on each, with a finite loss"

    torch.manual_seed(0)
    yield run_check("detection", check_detection, DEVICE_REMEDY)
    if models:
        yield run_check("training step", check_training, DEVICE_REMEDY)
    comparisons_by_operator = defaultdict(list)
    for report in (
        () if is_reference_backend(device.type) else (*detection_reports, *training_reports)
    ):
        for operator_name, comparison in report.operators.items():
            comparisons_by_operator[operator_name].append(comparison)
    for operator_name, comparisons in sorted(comparisons_by_operator.items()):
        yield _summarize_comparisons(f"kernel {operator_name}", comparisons)
    for stage_name, reports in (("detection", detection_reports), ("training", training_reports)):
        replay_comparisons = [report.replay for report in reports if report.replay]
        if not supports_cuda_graphs(device):
            yield CheckResult(f"{stage_name} graph", "skipped", "these kernels use no CUDA graph")
        elif replay_comparisons:
            yield _summarize_comparisons(f"{stage_name} graph", replay_comparisons)
        else:
            yield CheckResult(f"{stage_name} graph", "skipped", "an earlier check failed")


def check_compute(settings: Settings) -> Iterator[CheckResult]:
    """Check the device of `settings`, then the kernels and models on that device."""
    try:
        device = choose_device(settings.device)
    except Exception as error:
        yield make_failure("device", error, DEVICE_REMEDY)
        return
    yield from _check_device(device, settings)
    try:
        kernels = configure_device(device, settings.kernels)
    except Exception as error:
        yield make_failure("kernels", error, PLAIN_REMEDY)
        return
    if kernels.fallback_reason:
        yield CheckResult("kernels", "failed", str(kernels), TRITON_REMEDY)
    else:
        yield CheckResult("kernels", "ok", str(kernels))
    yield from _check_models(device)
