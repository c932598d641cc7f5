// Dataset picker. A dataset is {file} for an upload, or {source} for an object storage URL.

import { openConfirmDialog } from "../common/dialog.js";
import { createElement } from "../common/dom.js";
import { getFormValues, renderField, renderFileButton } from "../common/fields.js";
import { formatBytes } from "../common/format.js";
import { renderButton, renderEmptyState, renderUserText } from "../common/widgets.js";

const SAMPLE_CLASSES = ["plant", "piano"];
const DATASET_HINT =
  "A zip that holds each scan beside its labels, as NAME.ply and NAME.json, or a labelling tool's " +
  "project. Only the new classes need labels. The samples are simulated rooms.";

const openS3SourceDialog = (onSelect) =>
  openConfirmDialog({
    title: "A dataset in object storage",
    confirmLabel: "Check it",
    body: renderField(
      "URL of a prefix or a zip",
      createElement("input", {
        name: "source",
        required: true,
        placeholder: "s3://bucket/prefix/",
        spellcheck: "false",
      }),
    ),
    onConfirm: (form) => void onSelect({ source: getFormValues(form).source.trim() }),
  });

/** Render the picker. `onSelect` receives a dataset, and `onSelectSample` a class name. */
export function renderDatasetPicker(dataset, onSelect, onSelectSample) {
  const buttons = [
    renderFileButton(
      "Choose a dataset",
      (file) => onSelect({ file }),
      dataset ? "" : "primary",
      ".zip",
    ),
    renderButton("From S3", () => openS3SourceDialog(onSelect)),
    SAMPLE_CLASSES.map((className) =>
      renderButton(`Sample: ${className}s`, () => onSelectSample(className)),
    ),
  ];
  if (!dataset) return renderEmptyState("Drop a dataset here", DATASET_HINT, buttons);
  const { file, source } = dataset;
  return createElement(
    "div",
    { class: "heading" },
    createElement(
      "p",
      { class: "file-name" },
      createElement("strong", null, renderUserText(source ?? file.name)),
      file && createElement("span", { class: "muted" }, ` ${formatBytes(file.size)}`),
    ),
    createElement("div", { class: "actions" }, buttons),
  );
}
