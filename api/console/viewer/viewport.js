// A 3D viewport with four layers: ground grid, points, box wireframes and box labels.

import { createElement, createSvgElement, patchChildren } from "../common/dom.js";
import { formatSignificantDigits } from "../common/format.js";
import { renderUserText } from "../common/widgets.js";
import { getBoxEdges, getClassColourStyle } from "./boxes.js";
import { addScaledVector } from "./camera.js";
import { attachOrbitControls, CONTROLS_HELP_TEXT } from "./controls.js";
import { computePointColours, createPointRenderer } from "./points.js";

const MAX_LABEL_COUNT = 40;
const MAX_LABEL_SHIFTS = 3;
const LABEL_CHARACTER_WIDTH = 7; // CSS pixels, approximate
const LABEL_HEIGHT = 21; // CSS pixels, approximate
const FULL_RESOLUTION_DELAY_MS = 150;

const getGridSpacing = ({ radius }) => 10 ** Math.floor(Math.log10(radius * 0.9));

/** Return the line segments of a horizontal grid at the lower z bound of `cloud`. */
function computeGridSegments(cloud) {
  const { minBound, maxBound } = cloud;
  const spacing = getGridSpacing(cloud);
  const [minX, minY] = minBound.map((value) => (Math.floor(value / spacing) - 1) * spacing);
  const [maxX, maxY] = maxBound.map((value) => (Math.ceil(value / spacing) + 1) * spacing);
  const z = minBound[2];
  const getGridCoordinates = (start, end) =>
    Array.from(
      { length: Math.round((end - start) / spacing) + 1 },
      (_, index) => start + index * spacing,
    );
  return [
    ...getGridCoordinates(minX, maxX).map((x) => [
      [x, minY, z],
      [x, maxY, z],
    ]),
    ...getGridCoordinates(minY, maxY).map((y) => [
      [minX, y, z],
      [maxX, y, z],
    ]),
  ];
}

const renderSegments = (projection, segments, attributes) =>
  createSvgElement("path", {
    d: segments.map((segment) => projection.projectSegment(...segment)).join(""),
    ...attributes,
  });

/** Render a label above each of `boxes`. A label that overlaps an earlier label is shifted up. */
function renderBoxLabels(projection, boxes, highlightedBox) {
  const occupiedRects = [];
  return boxes.map((box) => {
    const anchor = projection.projectPoint(
      addScaledVector(box.center, box.axes[2], box.size[2] / 2),
    );
    if (!anchor) return null;
    const scoreText = box.score?.toFixed(2);
    const width = LABEL_CHARACTER_WIDTH * (Math.min(box.label.length, 25) + (scoreText ? 6 : 2));
    const labelRect = { x: Math.round(anchor[0]), y: Math.round(anchor[1]), width };
    const isOverlappingLabel = (rect) =>
      Math.abs(rect.x - labelRect.x) < (rect.width + labelRect.width) / 2 &&
      Math.abs(rect.y - labelRect.y) < LABEL_HEIGHT;
    for (let shiftCount = 0; shiftCount < MAX_LABEL_SHIFTS; shiftCount++) {
      const overlappingRect = occupiedRects.find(isOverlappingLabel);
      if (!overlappingRect) break;
      labelRect.y = overlappingRect.y - LABEL_HEIGHT;
    }
    occupiedRects.push(labelRect);
    const style = `${getClassColourStyle(box.label)}; translate: ${labelRect.x}px ${labelRect.y}px`;
    return createElement(
      "span",
      { class: `box-label ${box === highlightedBox ? "highlighted" : ""}`, style },
      renderUserText(box.label),
      scoreText && createElement("small", null, ` ${scoreText}`),
    );
  });
}

export class Viewport {
  #layers = {
    grid: createSvgElement("svg", { class: "grid" }),
    canvas: createElement("canvas"),
    boxes: createSvgElement("svg", { class: "boxes" }),
    labels: createElement("div"),
  };
  #caption = createElement("div", { class: "caption" });
  #drawPoints = createPointRenderer(this.#layers.canvas);
  #scene = null;
  #animationFrameId = 0;
  #fullResolutionTimeoutId = 0;

  constructor(camera, signal) {
    this.camera = camera;
    const attributes = {
      class: "viewport",
      tabindex: 0,
      role: "application",
      "aria-label": `3D view. ${CONTROLS_HELP_TEXT}`,
    };
    this.element = createElement("div", attributes, Object.values(this.#layers), this.#caption);
    attachOrbitControls(this.element, camera, () => camera.fitToCloud(this.#scene.cloud));
    camera.addEventListener("change", () => this.#scheduleRedraw(), { signal });
    const resizeObserver = new ResizeObserver(() => this.#scheduleRedraw());
    resizeObserver.observe(this.element);
    signal.addEventListener("abort", () => resizeObserver.disconnect());
  }

  /** Show `cloud` and `boxes`, hiding points with z > `maxZ`. `highlightedBox` may be null. */
  setScene({ cloud, boxes, title, highlightedBox, maxZ }) {
    const colours = computePointColours(cloud, boxes);
    this.#scene = { cloud, boxes, highlightedBox, maxZ, colours };
    patchChildren(
      this.#caption,
      createElement("span", null, title),
      createElement("small", null, `Grid ${formatSignificantDigits(getGridSpacing(cloud))} m`),
    );
    this.#scheduleRedraw();
  }

  /** Draw the next frame at pixel ratio 1, and debounce a redraw at `devicePixelRatio`. */
  #scheduleRedraw() {
    this.#animationFrameId ||= requestAnimationFrame(() => this.#drawScene(1));
    clearTimeout(this.#fullResolutionTimeoutId);
    if (devicePixelRatio > 1) {
      this.#fullResolutionTimeoutId = setTimeout(
        () => this.#drawScene(devicePixelRatio),
        FULL_RESOLUTION_DELAY_MS,
      );
    }
  }

  #drawScene(pixelRatio) {
    this.#animationFrameId = 0;
    const { clientWidth: width, clientHeight: height } = this.element;
    if (!this.#scene || !width || !height) return;
    const { cloud, boxes, colours, highlightedBox, maxZ } = this.#scene;
    const projection = this.camera.getProjection(width, height);
    this.#drawPoints(cloud, colours, this.camera, maxZ, pixelRatio);
    patchChildren(this.#layers.grid, renderSegments(projection, computeGridSegments(cloud)));
    patchChildren(
      this.#layers.boxes,
      boxes.map((box) =>
        renderSegments(projection, getBoxEdges(box), {
          style: getClassColourStyle(box.label),
          class: box === highlightedBox && "highlighted",
        }),
      ),
    );
    const labelledBoxes = boxes.filter(
      (box, index) => index < MAX_LABEL_COUNT || box === highlightedBox,
    );
    patchChildren(
      this.#layers.labels,
      renderBoxLabels(projection, labelledBoxes, highlightedBox).reverse(),
    );
  }
}
