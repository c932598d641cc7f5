// Per-class metric tables. A row is {name, metrics}; gate rows add `outcome` and `parentMetrics`.

import { createElement } from "../common/dom.js";
import { capitaliseText, formatCount, formatInteger, formatPercent } from "../common/format.js";
import {
  renderBadge,
  renderChips,
  renderProperties,
  renderTable,
  renderUserText,
} from "../common/widgets.js";

const VARIANTS_BY_OUTCOME = {
  held: "neutral",
  learnt: "success",
  forgotten: "error",
  "not learnt": "error",
  "no evidence": "warning",
};
const OUTCOME_ORDER = ["forgotten", "not learnt", "no evidence", "learnt", "held"];

const renderBar = (percent, className) =>
  percent != null && createElement("span", { class: className, style: `width: ${percent}%` });

const renderApCell = ({ metrics, parentMetrics }) =>
  createElement(
    "div",
    { class: "ap" },
    createElement(
      "span",
      { class: "bars" },
      renderBar(metrics?.ap25, "candidate"),
      renderBar(parentMetrics?.ap25, "baseline"),
    ),
    createElement("strong", null, formatPercent(metrics?.ap25)),
  );

function renderApDeltaCell({ metrics, parentMetrics }) {
  if (!metrics || !parentMetrics) return "–";
  const delta = Number((metrics.ap25 - parentMetrics.ap25).toFixed(1));
  const text = `${delta > 0 ? "+" : delta < 0 ? "−" : ""}${Math.abs(delta).toFixed(1)}`;
  return createElement(
    "span",
    { class: delta >= 1 ? "positive" : delta <= -1 ? "negative" : "muted" },
    text,
  );
}

const renderOutcomeCell = ({ outcome, reason }) =>
  createElement(
    "span",
    { title: reason },
    renderBadge(capitaliseText(outcome), VARIANTS_BY_OUTCOME[outcome]),
  );

const createMetricColumn = (title, metricName) => [
  title,
  ({ metrics }) => formatPercent(metrics?.[metricName]),
  "number",
];

const CLASS_COLUMN = ["Class", ({ name }) => renderUserText(name), "name"];
const AP_COLUMN = ["AP@0.25", renderApCell, "wide"];
const SECONDARY_COLUMNS = [
  createMetricColumn("AP@0.5", "ap50"),
  createMetricColumn("Recall", "recall"),
  createMetricColumn("Precision", "precision"),
  ["Boxes", ({ metrics }) => formatInteger(metrics?.boxes ?? 0), "number"],
];

const getRowKey = (row) => row.name;

/** Render the classes of `gate` in OUTCOME_ORDER, compared with version number `parentVersion`. */
export function renderGateTable(gate, parentVersion) {
  const rows = Object.entries(gate.classes)
    .map(([name, classResult]) => ({
      ...classResult,
      name,
      metrics: classResult.candidate,
      parentMetrics: classResult.before[parentVersion],
    }))
    .sort(
      (left, right) => OUTCOME_ORDER.indexOf(left.outcome) - OUTCOME_ORDER.indexOf(right.outcome),
    );
  const hasParentMetrics = rows.some((row) => row.parentMetrics);
  const comparisonColumns = [
    [
      [createElement("i", { class: "swatch baseline" }), `v${parentVersion}`],
      ({ parentMetrics }) => formatPercent(parentMetrics?.ap25),
      "number muted",
    ],
    ["Change", renderApDeltaCell, "number"],
  ];
  const columns = [
    CLASS_COLUMN,
    ["Verdict", renderOutcomeCell],
    AP_COLUMN,
    ...(hasParentMetrics ? comparisonColumns : []),
    ...SECONDARY_COLUMNS,
  ];
  return [
    renderTable(columns, rows, getRowKey),
    createElement(
      "p",
      { class: "muted note" },
      "In percent, on scans that it never trained on.",
      hasParentMetrics && ` Version ${parentVersion}, its parent, was scored on the same scans.`,
    ),
  ];
}

export function renderEvaluationTable(report) {
  const rows = Object.entries(report.classes).map(([name, metrics]) => ({ name, metrics }));
  return [
    renderProperties([
      ["mAP@0.25", formatPercent(report.map25)],
      ["mAP@0.5", formatPercent(report.map50)],
      ["Scored on", formatCount(report.scans, "scan")],
    ]),
    renderTable([CLASS_COLUMN, AP_COLUMN, ...SECONDARY_COLUMNS], rows, getRowKey),
    report.not_scored.length > 0 &&
      createElement(
        "p",
        { class: "muted note" },
        "The dataset has no boxes of ",
        renderChips(report.not_scored),
      ),
  ];
}
