// Dataset validation report: errors, totals and per-class statistics.

import { createElement } from "../common/dom.js";
import { renderCheckbox } from "../common/fields.js";
import { capitaliseText, formatCount, formatInteger } from "../common/format.js";
import { replaceOptionNames } from "../common/frames.js";
import {
  renderBadge,
  renderNotice,
  renderProperties,
  renderTable,
  renderUserText,
} from "../common/widgets.js";
import { getClassColourStyle } from "../viewer/boxes.js";

function renderValidationErrors(errors) {
  const renderErrorItem = ({ code, file, cause, remedy }) =>
    createElement(
      "li",
      null,
      file
        ? [createElement("strong", null, renderUserText(file)), `: ${replaceOptionNames(cause, code)}. `]
        : `${capitaliseText(cause)}. `,
      replaceOptionNames(remedy, code),
    );
  return renderNotice(
    "error",
    `${formatCount(errors.length, "problem")} to fix before a job can start`,
    createElement("ul", { class: "validation-errors", tabindex: 0 }, errors.map(renderErrorItem)),
  );
}

export const renderReportSummary = (report) => [
  report.ok
    ? renderNotice("success", "The dataset can be used")
    : renderValidationErrors(report.problems),
  renderProperties([
    ["Scans", formatInteger(report.scans)],
    ["Points", formatInteger(report.points)],
    ["Layout", report.format],
  ]),
];

function renderClassBadge(className, isExistingClass, selectedClasses) {
  if (!isExistingClass(className)) return renderBadge("New", "success");
  return selectedClasses.has(className)
    ? renderBadge("Teach further", "info")
    : renderBadge("Known");
}

/**
 * Render a row for each element of `classStatistics`, new classes first. `selectedClasses` is a
 * Set of class names. A checkbox change calls `onToggle(className, isChecked)`.
 */
export function renderClassTable(classStatistics, isExistingClass, selectedClasses, onToggle) {
  const renderNameCell = (row) =>
    renderCheckbox(
      [
        createElement("i", { class: "swatch", style: getClassColourStyle(row.name) }),
        createElement("span", { class: "truncated" }, renderUserText(row.name)),
      ],
      {
        checked: selectedClasses.has(row.name),
        onchange: ({ target }) => onToggle(row.name, target.checked),
      },
    );
  const renderBoxCountCell = (row) => [
    formatInteger(row.boxes),
    row.empty_boxes > 0 &&
      createElement("small", { class: "negative" }, ` ${formatInteger(row.empty_boxes)} empty`),
  ];
  const columns = [
    ["Teach", renderNameCell, "name"],
    ["Class is", (row) => renderClassBadge(row.name, isExistingClass, selectedClasses)],
    ["Boxes", renderBoxCountCell, "number"],
    ["Scans", (row) => formatInteger(row.scans), "number"],
    [
      "Mean size, m",
      (row) => row.mean_size?.map((length) => length.toFixed(2)).join(" × ") ?? "–",
      "number",
    ],
    [
      "Points a box",
      (row) => (row.points_per_box ? formatInteger(Math.round(row.points_per_box.median)) : "–"),
      "number",
    ],
  ];
  const rows = classStatistics.toSorted(
    (left, right) => isExistingClass(left.name) - isExistingClass(right.name),
  );
  return renderTable(columns, rows, (row) => row.name);
}
