// Formats a response's frame, and handles `ambiguous-frame` errors.

import { SCAN_OPTION_LABELS } from "./fields.js";

const AMBIGUOUS_FRAME_CODE = "ambiguous-frame";
const OPTION_NAME_PATTERN = /`(unit|up|pose|depth_scale)`/g;

/** Return [name, value] entries for the unit, up axis and estimated tilt of a detection. */
export function describeFrame({ unit, up, pose, estimated = [] }) {
  const formatValue = (optionName, value) =>
    estimated.includes(optionName) ? `${value} (estimated)` : value;
  const entries = [
    [SCAN_OPTION_LABELS.unit, formatValue("unit", unit)],
    [SCAN_OPTION_LABELS.up, formatValue("up", up)],
  ];
  if (estimated.includes("pose")) {
    const axisIndex = "xyz".indexOf(up.at(-1));
    const tiltDegrees = (Math.acos(pose[axisIndex][axisIndex]) * 180) / Math.PI;
    entries.push(["Tilt", formatValue("pose", `${Math.round(tiltDegrees)}°`)]);
  }
  return entries;
}

/** Return `text` with field labels in place of option names, if `code` is "ambiguous-frame". */
export const replaceOptionNames = (text, code) =>
  code === AMBIGUOUS_FRAME_CODE
    ? text.replace(OPTION_NAME_PATTERN, (_, optionName) => `“${SCAN_OPTION_LABELS[optionName]}”`)
    : text;

/**
 * Mark as invalid, and reveal, the controls of `form` that resolve the "ambiguous-frame" errors in
 * `errors`: each is the first option in a remedy. Unmark the others. Return the marked controls.
 */
export function markAmbiguousFields(form, errors) {
  const optionNames = errors
    .filter(({ code }) => code === AMBIGUOUS_FRAME_CODE)
    .map(({ remedy }) => [...remedy.matchAll(OPTION_NAME_PATTERN)][0]?.[1]);
  for (const control of form.elements) {
    const isInvalid = optionNames.includes(control.name);
    control.ariaInvalid = isInvalid ? "true" : null;
    if (isInvalid) control.closest("details")?.setAttribute("open", "");
  }
  return [...form.elements].filter((control) => control.ariaInvalid);
}
