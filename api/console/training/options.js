// Training options: the form fields, and the request built from their values.

import { createElement } from "../common/dom.js";
import { renderCheckbox, renderField, renderSelect } from "../common/fields.js";
import { PROMOTION_CHOICES } from "../versions/actions.js";

/** The value of the `parent` field that requests a new base model. */
export const NEW_BASE_MODEL = "base";

const METHOD_CHOICES = [["", "Default"], "branch", "sdcot++", "sdcot", "finetune", "freeze"];
const DETECTOR_CHOICES = [["", "Default"], "votenet", "3detr", "3detr-m", "cagroup3d"];

export const renderTrainingOptions = (parentSelect) => [
  createElement(
    "div",
    { class: "field-row" },
    renderField("Add to", parentSelect),
    renderField("Go live", renderSelect("promote", PROMOTION_CHOICES)),
    renderField(
      "Steps",
      createElement("input", {
        name: "steps",
        type: "number",
        min: 1,
        placeholder: "From the number of scans",
      }),
    ),
  ),
  createElement(
    "details",
    null,
    createElement("summary", null, "More options"),
    createElement(
      "div",
      { class: "field-group" },
      createElement(
        "div",
        { class: "field-row" },
        renderField("Method", renderSelect("method", METHOD_CHOICES)),
        renderField("Detector, for a new base", renderSelect("detector", DETECTOR_CHOICES)),
        renderField(
          "Validation dataset (zip)",
          createElement("input", { type: "file", name: "validation", accept: ".zip" }),
        ),
        renderField(
          "Settings",
          createElement("input", { name: "settings", placeholder: "JSON", autocomplete: "off" }),
        ),
      ),
      renderCheckbox("Known classes are labelled in full here: use their labels too", {
        name: "labelled",
      }),
      renderCheckbox("Also train on the scans of the jobs that made the parent", {
        name: "replay",
        value: "true",
      }),
    ),
  ),
];

/** Return `classNames` as one CSV row, in which a name with a comma or a quote is quoted. */
function joinClassNames(classNames) {
  return classNames
    .map((name) => (/[",]/.test(name) ? `"${name.replaceAll('"', '""')}"` : name))
    .join();
}

/**
 * Return the {path, fields} of a training request. `selectedClasses` is the Set of class names to
 * train. `existingClasses` lists the dataset's classes that the parent version already detects.
 */
export function buildTrainingRequest(formValues, selectedClasses, existingClasses) {
  const { parent, labelled, replay, detector, ...commonFields } = formValues;
  const classes = joinClassNames([...selectedClasses]);
  if (parent === NEW_BASE_MODEL) {
    return { path: "models", fields: { ...commonFields, classes, detector } };
  }
  return {
    path: "classes",
    fields: {
      ...commonFields,
      classes,
      parent,
      replay,
      existing: existingClasses.some((name) => selectedClasses.has(name)) ? "extend" : null,
      labelled:
        labelled && joinClassNames(existingClasses.filter((name) => !selectedClasses.has(name))),
    },
  };
}
