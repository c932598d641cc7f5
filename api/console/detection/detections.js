// List of the boxes that a model version detected.

import { getNonEmptyEntries } from "../common/api.js";
import { createElement } from "../common/dom.js";
import { formatCount } from "../common/format.js";
import { downloadFile, renderButton, renderUserText } from "../common/widgets.js";
import { getClassColourStyle } from "../viewer/boxes.js";

/**
 * Download `response` without the boxes below `scoreThreshold`, as a label file for `scan`. It
 * includes the options that the scan was read with, except `format`, which a label file lacks.
 */
function downloadDetections(response, scoreThreshold, scan) {
  const boxes = response.boxes.filter((box) => box.score >= scoreThreshold);
  const fileName = `${scan.file.name.replace(/\.[^.]*$/, "")}.json`;
  const readingOptions = Object.fromEntries(getNonEmptyEntries({ ...scan.options, format: null }));
  const labels = { ...readingOptions, ...response, boxes };
  downloadFile(new File([JSON.stringify(labels, null, 1)], fileName));
}

/**
 * Render a button for each of `boxes`. `onHighlight` receives the hovered or focused box, or null
 * when there is none. `onSelect` receives the clicked box.
 */
export function renderDetectionList(
  { response, boxes },
  scoreThreshold,
  scan,
  onHighlight,
  onSelect,
) {
  const clearHighlight = () => onHighlight(null);
  const renderDetection = (box) => {
    const highlightBox = () => onHighlight(box);
    const handlers = {
      onclick: () => onSelect(box),
      onpointerenter: highlightBox,
      onpointerleave: clearHighlight,
      onfocus: highlightBox,
      onblur: clearHighlight,
    };
    return createElement(
      "li",
      null,
      createElement(
        "button",
        { type: "button", ...handlers },
        createElement("i", { class: "swatch", style: getClassColourStyle(box.label) }),
        createElement("span", { class: "truncated" }, renderUserText(box.label)),
        createElement(
          "small",
          { class: "muted" },
          `${box.size.map((length) => length.toFixed(1)).join(" × ")} m`,
        ),
        createElement("strong", { class: "number" }, box.score.toFixed(2)),
      ),
    );
  };
  return createElement(
    "section",
    { class: "detections", "aria-label": `Found by v${response.version}` },
    createElement(
      "h2",
      null,
      `v${response.version} finds ${formatCount(boxes.length, "box", "boxes")}`,
      renderButton("Save JSON", () => downloadDetections(response, scoreThreshold, scan), "small"),
    ),
    boxes.length
      ? createElement("ol", null, boxes.map(renderDetection))
      : scan.totalPointCount > 0 &&
          createElement(
            "p",
            { class: "muted note" },
            "Lower the threshold, or check the unit and the up axis.",
          ),
  );
}
