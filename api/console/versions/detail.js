// Version detail panel: gate result, metrics and provenance.

import { createElement } from "../common/dom.js";
import { formatCount } from "../common/format.js";
import {
  renderBadge,
  renderBulletList,
  renderButton,
  renderChips,
  renderJobLink,
  renderLinkButton,
  renderNotice,
  renderProperties,
  renderTimestamp,
  renderVersionLink,
} from "../common/widgets.js";
import {
  exportVersion,
  openActivateDialog,
  openDeleteDialog,
  openEvaluateDialog,
  openRetireDialog,
} from "./actions.js";
import { renderEvaluationTable, renderGateTable } from "./scores.js";

const MAX_DISPLAYED_REASONS = 5;

function renderGateResult(gate) {
  if (gate.passed) {
    return renderNotice(
      "success",
      "Passed the gate",
      createElement("p", null, "Every old class held, and every new one was learnt."),
    );
  }
  const reasons = gate.reasons.slice(0, MAX_DISPLAYED_REASONS);
  const omittedCount = gate.reasons.length - MAX_DISPLAYED_REASONS;
  if (omittedCount > 0) reasons.push(`and ${omittedCount} more`);
  return renderNotice(
    "warning",
    "Failed the gate",
    renderBulletList(reasons),
    createElement(
      "p",
      null,
      "Teach again with more scans or steps, or try it on a scan and decide yourself.",
    ),
  );
}

function renderVersionMetrics({ metrics, parent, classes, imported }) {
  if (imported) {
    const hint =
      "The gate has not evaluated this version, and has no check set for its classes. " +
      "Evaluate it before you activate it.";
    return [
      renderNotice("neutral", "Imported", createElement("p", null, hint)),
      renderChips(classes),
    ];
  }
  if (metrics.gate) return [renderGateResult(metrics.gate), renderGateTable(metrics.gate, parent)];
  const footnote = createElement(
    "p",
    { class: "muted note" },
    "On simulated rooms. Evaluate it on your own scans before you rely on it.",
  );
  return [renderEvaluationTable(metrics.check_set), footnote];
}

const formatCheckSets = (checkSets) =>
  checkSets
    .map(
      (checkSet) =>
        `${formatCount(checkSet.scans, "scan")}, ${checkSet.deleted_at ? "deleted" : checkSet.source}`,
    )
    .join("; ");

const renderDigest = (sha256) =>
  sha256 && createElement("span", { class: "mono", title: sha256 }, sha256.slice(0, 12));

const renderJsonDetails = (title, content) =>
  createElement(
    "details",
    { "data-key": title },
    createElement("summary", null, title),
    createElement("pre", null, JSON.stringify(content, null, 2)),
  );

export function renderVersionDetail(version, versionList) {
  const { version: versionNumber, parent } = version;
  const isActive = versionNumber === versionList.activeVersion;
  const hasParent = versionList.versions.has(parent);
  const comparisonVersion = isActive ? hasParent && parent : versionList.activeVersion;
  return createElement(
    "section",
    { class: "card stack", "aria-label": `Version ${versionNumber}` },
    createElement(
      "div",
      { class: "heading" },
      createElement(
        "h2",
        { class: "title" },
        `Version ${versionNumber}`,
        isActive ? renderBadge("Live", "success") : renderBadge("Inactive"),
      ),
      createElement(
        "div",
        { class: "actions" },
        renderLinkButton(
          `#/try?version=${versionNumber}${comparisonVersion ? `&against=${comparisonVersion}` : ""}`,
          comparisonVersion ? `Compare with v${comparisonVersion}` : "Try it",
          "small",
        ),
        renderButton("Evaluate", () => openEvaluateDialog(version), "small"),
        renderButton("Retire classes", () => openRetireDialog(version), "small"),
        renderButton("Export", () => exportVersion(version), "small"),
        !isActive && renderButton("Delete", () => openDeleteDialog(version), "small danger-text"),
        !isActive &&
          renderButton("Activate", () => openActivateDialog(version, versionList), "small primary"),
      ),
    ),
    renderProperties([
      ["Created", renderTimestamp(version.created_at)],
      [
        "Parent",
        hasParent ? renderVersionLink(parent) : parent ? `v${parent}, deleted` : "None: a base",
      ],
      ["Job", version.job && renderJobLink(version.job)],
      ["Method", parent && version.settings.method],
      ["Classes", version.classes.length],
      ["Check set", formatCheckSets(version.check_sets)],
      ["SHA-256", renderDigest(version.sha256)],
    ]),
    renderVersionMetrics(version),
    createElement(
      "div",
      { "data-key": "metadata" },
      renderJsonDetails("Training settings", { dataset: version.dataset, ...version.settings }),
      renderJsonDetails("Training boxes by class", version.class_counts),
      renderJsonDetails("Preprocessing", version.preprocessing),
      renderJsonDetails("Architecture", version.architecture),
    ),
  );
}
