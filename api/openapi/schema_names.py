"""The public names of OpenAPI schemas, from which generated clients take their class names."""

from typing import Any

REFERENCE_PREFIX = "#/components/schemas/"
# Python class name -> public name. A class that is not listed is published under its Python name.
PUBLIC_SCHEMA_NAMES = {
    # Component schemas
    "ActivationList": "ChangeList",
    "ActivationResponse": "Change",
    "ActiveVersionResponse": "Active",
    "CheckSetDeletionResponse": "Unjudged",
    "CheckSetResponse": "CheckSetReply",
    "CheckSetSource": "CheckSource",
    "CountStatistics": "Spread",
    "DatasetResponse": "DatasetReply",
    "DetectResponse": "DetectReply",
    "DryRunResponse": "DryRunReply",
    "InferResponse": "InferReply",
    "InputProblem": "Finding",
    "JobKind": "Kind",
    "JobResponse": "JobReply",
    "JobStatus": "Status",
    "PresignedUpload": "Invitation",
    "PreviewBox": "SeenBox",
    "ProblemDetails": "Problem",
    "ProtocolErrorResponse": "Refusal",
    "ReadinessResponse": "Readiness",
    "VersionResponse": "VersionReply",
    # Schemas that are inlined in request bodies, and named only by their titles
    "ActivationRequest": "SwitchRequest",
    "AugmentationConfig": "Augmentation",
    "ConsistencyConfig": "Consistency",
    "DistillationConfig": "Distillation",
    "NamedTensor": "Named",
    "PseudoLabelConfig": "PseudoLabels",
    "TrainBaseRequest": "BaseRequest",
    "TrainingConfig": "Recipe",
    "WeakSupervisionConfig": "Weak",
}


def _get_public_name(class_name: str) -> str:
    return PUBLIC_SCHEMA_NAMES.get(class_name, class_name)


def _rename_references_and_titles(node: Any) -> None:
    if isinstance(node, list):
        for item in node:
            _rename_references_and_titles(item)
    elif isinstance(node, dict):
        if "$ref" in node:
            class_name = node["$ref"].removeprefix(REFERENCE_PREFIX)
            node["$ref"] = REFERENCE_PREFIX + _get_public_name(class_name)
        if isinstance(node.get("title"), str):  # a property named `title` is a dict
            node["title"] = _get_public_name(node["title"])
        for value in node.values():
            _rename_references_and_titles(value)


def apply_public_schema_names(document: dict[str, Any]) -> None:
    """Rename the component schemas of `document`, their references and their titles, in place."""
    _rename_references_and_titles(document)
    components = document["components"]
    schemas = {
        _get_public_name(class_name): schema for class_name, schema in components["schemas"].items()
    }
    components["schemas"] = dict(sorted(schemas.items()))
