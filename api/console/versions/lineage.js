// Lineage graph: a node for each version, with an edge to its parent.

import { createElement, createSvgElement } from "../common/dom.js";
import { formatCount } from "../common/format.js";
import { renderBadge, renderTimestamp, renderUserText } from "../common/widgets.js";
import { diffClasses } from "./version-list.js";

// All dimensions are in CSS pixels.
const ROW_HEIGHT = 52;
const MAX_COLUMN_SPACING = 14;
const GRAPH_MARGIN = 18;
const MAX_GRAPH_WIDTH = 70; // excluding the margins

/**
 * Return a Map from version number to column index. `versions` is ordered newest first. A version
 * takes the first column that a child reserved for it, or else the first unreserved column.
 */
function assignColumns(versions) {
  let reservations = []; // a parent's version number, or null, for each column
  const columnByVersion = new Map();
  for (const { version, parent } of versions.values()) {
    const columnIndex = reservations.includes(version)
      ? reservations.indexOf(version)
      : [...reservations, null].indexOf(null);
    reservations = reservations.map((reservation) =>
      reservation === version ? null : reservation,
    );
    reservations[columnIndex] = versions.has(parent) ? parent : null;
    columnByVersion.set(version, columnIndex);
  }
  return columnByVersion;
}

/** Render the SVG graph for `visibleVersions`, which start at `startIndex` in `versions`. */
function renderGraph({ versions, activeVersion }, startIndex, visibleVersions) {
  const columnByVersion = assignColumns(versions);
  const maxColumnIndex = Math.max(...columnByVersion.values());
  const columnSpacing = Math.min(MAX_COLUMN_SPACING, MAX_GRAPH_WIDTH / maxColumnIndex);
  const nodePositions = new Map(
    [...columnByVersion].map(([versionNumber, columnIndex], rowIndex) => [
      versionNumber,
      [GRAPH_MARGIN + columnIndex * columnSpacing, (rowIndex - startIndex + 0.5) * ROW_HEIGHT],
    ]),
  );
  const edgePaths = [...versions.values()]
    .filter(({ parent }) => nodePositions.has(parent))
    .map(({ version, parent }) => {
      const [x, y] = nodePositions.get(version);
      const [parentX, parentY] = nodePositions.get(parent);
      const controlPoints = `${x} ${parentY - ROW_HEIGHT * 0.2} ${parentX} ${parentY - ROW_HEIGHT * 0.5}`;
      return `M${x} ${y}V${parentY - ROW_HEIGHT * 0.7}C${controlPoints} ${parentX} ${parentY}`;
    });
  const nodes = visibleVersions.map(({ version }) => {
    const [cx, cy] = nodePositions.get(version);
    return createSvgElement("circle", {
      cx,
      cy,
      r: 4.5,
      class: version === activeVersion && "active",
    });
  });
  const width = 2 * GRAPH_MARGIN + maxColumnIndex * columnSpacing;
  const height = visibleVersions.length * ROW_HEIGHT;
  return createSvgElement(
    "svg",
    { width, height, "aria-hidden": "true" },
    createSvgElement("path", { d: edgePaths.join("") }),
    nodes,
  );
}

/** Render the class changes from `parentVersion`, or the class count if it is undefined. */
function renderClassSummary(version, parentVersion) {
  const originPrefix = version.imported ? "Imported, " : version.parent ? "" : "Base, ";
  if (!parentVersion) return originPrefix + formatCount(version.classes.length, "class", "classes");
  const { addedClasses, removedClasses } = diffClasses(parentVersion, version);
  const renderChanges = (sign, names) => names.map((name) => [sign, renderUserText(name), " "]);
  return addedClasses.length + removedClasses.length
    ? [renderChanges("+", addedClasses), renderChanges("−", removedClasses)]
    : "Same classes";
}

/** Render `rowCount` versions from `startIndex`. A click calls `onSelect(versionNumber, event)`. */
export function renderLineage(versionList, startIndex, rowCount, selectedVersion, onSelect) {
  const visibleVersions = [...versionList.versions.values()].slice(
    startIndex,
    startIndex + rowCount,
  );
  const graph = renderGraph(versionList, startIndex, visibleVersions);
  const renderRow = (version) => {
    const versionNumber = version.version;
    const linkAttributes = {
      href: `#/versions/${versionNumber}`,
      "aria-current": versionNumber === selectedVersion && "true",
      style: `height: ${ROW_HEIGHT}px; padding-left: ${graph.getAttribute("width")}px`,
      onclick: (event) => onSelect(versionNumber, event),
    };
    return createElement(
      "li",
      { "data-key": versionNumber },
      createElement(
        "a",
        linkAttributes,
        createElement(
          "span",
          { class: "version-summary" },
          createElement(
            "span",
            { class: "truncated" },
            createElement("strong", null, `v${versionNumber}`),
            " ",
            renderClassSummary(version, versionList.versions.get(version.parent)),
          ),
          createElement(
            "small",
            { class: "muted" },
            renderTimestamp(version.created_at),
            version.parent && ` · from v${version.parent}`,
          ),
        ),
        versionNumber === versionList.activeVersion
          ? renderBadge("Live", "success")
          : version.metrics.gate?.passed === false && renderBadge("Failed gate", "error"),
      ),
    );
  };
  return createElement(
    "div",
    { class: "lineage" },
    createElement("ol", null, visibleVersions.map(renderRow)),
    graph,
  );
}
