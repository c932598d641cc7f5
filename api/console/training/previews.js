// Preview panel: sample scans from a dataset, with their ground-truth boxes.

import { createElement, patchChildren } from "../common/dom.js";
import { renderUserText } from "../common/widgets.js";
import { addBoxAxes } from "../viewer/boxes.js";
import { createPointCloud } from "../viewer/cloud.js";
import { Viewer } from "../viewer/viewer.js";

const PREVIEW_HINT =
  "Each box should fit its object tightly. If not, check the unit, the up axis and the yaw.";

export function createPreviewPanel(signal) {
  const viewer = new Viewer(signal);
  const header = createElement("div", { class: "heading" });
  const element = createElement(
    "section",
    { class: "card previews", "aria-label": "Labels on a scan", hidden: true },
    header,
    viewer.element,
    createElement("p", { class: "muted note" }, PREVIEW_HINT),
  );

  function showPreviews(previews, selectedIndex = 0) {
    element.hidden = !previews.length;
    if (!previews.length) return;
    const renderTab = ({ name }, index) =>
      createElement(
        "button",
        {
          type: "button",
          title: name,
          "aria-current": index === selectedIndex && "true",
          onclick: () => showPreviews(previews, index),
        },
        `Scan ${index + 1}`,
      );
    const preview = previews[selectedIndex];
    patchChildren(
      header,
      createElement("h2", null, "Labels on a scan"),
      createElement("div", { class: "segmented-control" }, previews.map(renderTab)),
    );
    viewer.setScene(createPointCloud(preview), [
      { title: renderUserText(preview.name), boxes: preview.boxes.map(addBoxAxes) },
    ]);
  }

  return { element, showPreviews };
}
