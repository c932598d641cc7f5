// Form controls.

import { createElement } from "./dom.js";

export const renderField = (label, control, hint) =>
  createElement(
    "div",
    { class: "field", "data-key": label },
    createElement("label", null, createElement("span", null, label), control),
    hint && createElement("small", { class: "muted" }, hint),
  );

/** Render <option> elements. Each element of `choices` is a value or a [value, text] pair. */
export const renderOptions = (choices, selectedValue) =>
  choices.map((choice) => {
    const [value, text] = Array.isArray(choice) ? choice : [choice, choice];
    const selected = String(value) === String(selectedValue);
    return createElement("option", { value, selected, "data-key": value }, text);
  });

export const renderSelect = (name, choices, selectedValue) =>
  createElement("select", { name }, renderOptions(choices, selectedValue));

export const renderCheckbox = (label, attributes) =>
  createElement(
    "label",
    { class: "checkbox" },
    createElement("input", { type: "checkbox", ...attributes }),
    label,
  );

export const SCAN_OPTION_LABELS = {
  unit: "Unit",
  up: "Up axis",
  pose: "Pose",
  depth_scale: "Depth scale",
};

/** Render the select of the option `name`. "Auto" has the value "", which requests omit. */
const renderAutoField = (name, values) =>
  renderField(SCAN_OPTION_LABELS[name], renderSelect(name, [["", "Auto"], ...values]));

export const renderFrameFields = () =>
  createElement(
    "div",
    { class: "field-pair" },
    renderAutoField("unit", ["m", "cm", "mm", "ft", "in"]),
    renderAutoField("up", ["z", "y", "x", "-z", "-y", "-x"]),
  );

/** Return the values of `form` by field name, omitting empty file inputs. */
export const getFormValues = (form) =>
  Object.fromEntries([...new FormData(form)].filter(([, value]) => value.name !== ""));

/** Render a button that opens the file picker and passes the selected file to `onFile`. */
export function renderFileButton(text, onFile, variant = "", accept = null) {
  const handleChange = ({ target }) => {
    if (target.files.length) onFile(target.files[0]);
    target.value = ""; // so that selecting the same file again fires "change"
  };
  return createElement(
    "label",
    { class: `button ${variant}` },
    text,
    createElement("input", {
      type: "file",
      class: "visually-hidden",
      accept,
      onchange: handleChange,
    }),
  );
}

/** Pass the first file of each drop on `dropZone` to `onFile`. */
export function attachDropHandlers(dropZone, onFile) {
  dropZone.ondragover = (event) => {
    event.preventDefault();
    dropZone.classList.add("drag-over");
  };
  dropZone.ondragleave = () => dropZone.classList.remove("drag-over");
  dropZone.ondrop = (event) => {
    event.preventDefault();
    dropZone.classList.remove("drag-over");
    if (event.dataTransfer.files.length) onFile(event.dataTransfer.files[0]);
  };
}

const renderTextField = (label, name, placeholder) =>
  renderField(
    label,
    createElement("input", { name, placeholder, autocomplete: "off", spellcheck: "false" }),
  );

/** Render the format-specific scan options, after `extraFields`: [label, name, placeholder]. */
export const renderScanOptionFields = (...extraFields) =>
  createElement(
    "details",
    null,
    createElement("summary", null, "More about the file"),
    createElement(
      "div",
      { class: "field-group" },
      extraFields.map((field) => renderTextField(...field)),
      renderTextField("Columns", "columns", "4, or id,x,y,z"),
      renderTextField("Array in an .npz", "array"),
      renderTextField("Depth image's intrinsics", "intrinsics", "fx,fy,cx,cy"),
      renderTextField(SCAN_OPTION_LABELS.depth_scale, "depth_scale", "Values per metre: 1000"),
      renderTextField(SCAN_OPTION_LABELS.pose, "pose", "Quaternion x,y,z,w, or a matrix"),
    ),
  );
