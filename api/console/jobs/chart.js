// SVG line chart of a metric against the training step.

import { createElement, createSvgElement } from "../common/dom.js";
import { formatInteger, formatSignificantDigits } from "../common/format.js";

// All dimensions are in viewBox units.
const CHART_WIDTH = 300;
const CHART_HEIGHT = 140;
const PLOT_LEFT = 38;
const PLOT_RIGHT = 288;
const PLOT_TOP = 8;
const PLOT_BOTTOM = 120;
const PLOT_WIDTH = PLOT_RIGHT - PLOT_LEFT;
const PLOT_HEIGHT = PLOT_BOTTOM - PLOT_TOP;

/** Return round axis ticks that cover `minValue` to `maxValue` in about three intervals. */
function computeTicks(minValue, maxValue) {
  const minInterval = (maxValue - minValue || 1) / 3;
  const magnitude = 10 ** Math.floor(Math.log10(minInterval));
  const interval = magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude >= minInterval);
  const firstIndex = Math.floor(minValue / interval);
  const tickCount = Math.max(2, Math.ceil(maxValue / interval) - firstIndex + 1);
  return Array.from({ length: tickCount }, (_, index) => (firstIndex + index) * interval);
}

/**
 * Plot `points`, which are [step, value] pairs. Mark the point nearest to `hoveredStep`, or the
 * last point if it is null. `onHover` receives the step under the pointer, or null on leaving.
 */
export function renderChart(title, points, totalSteps, hoveredStep, onHover) {
  const values = points.map(([, value]) => value);
  const ticks = computeTicks(Math.min(0, ...values), Math.max(...values));
  const scaleX = (step) => PLOT_LEFT + (step / totalSteps) * PLOT_WIDTH;
  const scaleY = (value) =>
    PLOT_BOTTOM - ((value - ticks[0]) / (ticks.at(-1) - ticks[0])) * PLOT_HEIGHT;
  const getStepDistance = ([step]) => Math.abs(step - (hoveredStep ?? totalSteps));
  const [markerStep, markerValue] = points.reduce((nearest, point) =>
    getStepDistance(point) < getStepDistance(nearest) ? point : nearest,
  );
  const linePoints = points.map(([step, value]) => `${scaleX(step)},${scaleY(value)}`).join(" ");
  const areaStart = `${scaleX(points[0][0])},${scaleY(0)}`;
  const areaEnd = `${scaleX(points.at(-1)[0])},${scaleY(0)}`;
  const handlePointerMove = ({ currentTarget, clientX }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    const pointerX = ((clientX - left) / width) * CHART_WIDTH;
    onHover(((pointerX - PLOT_LEFT) / PLOT_WIDTH) * totalSteps);
  };
  const [firstValueText, lastValueText] = [values[0], values.at(-1)].map(formatSignificantDigits);
  const ariaLabel = `${title}: from ${firstValueText} to ${lastValueText}`;
  return createElement(
    "figure",
    { class: "chart", "data-key": title },
    createElement(
      "figcaption",
      null,
      createElement("span", null, title),
      hoveredStep !== null &&
        createElement("small", { class: "muted" }, `step ${formatInteger(markerStep)}`),
      createElement("strong", null, formatSignificantDigits(markerValue)),
    ),
    createSvgElement(
      "svg",
      {
        viewBox: `0 0 ${CHART_WIDTH} ${CHART_HEIGHT}`,
        role: "img",
        "aria-label": ariaLabel,
        onpointermove: handlePointerMove,
        onpointerleave: () => onHover(null),
      },
      ticks.map((tick) => [
        createSvgElement("line", {
          x1: PLOT_LEFT,
          x2: PLOT_RIGHT,
          y1: scaleY(tick),
          y2: scaleY(tick),
        }),
        createSvgElement(
          "text",
          { x: PLOT_LEFT - 6, y: scaleY(tick) + 3, "text-anchor": "end" },
          formatSignificantDigits(tick),
        ),
      ]),
      createSvgElement("text", { x: PLOT_LEFT, y: CHART_HEIGHT - 4 }, "0"),
      createSvgElement(
        "text",
        { x: PLOT_RIGHT, y: CHART_HEIGHT - 4, "text-anchor": "end" },
        `${formatInteger(totalSteps)} steps`,
      ),
      createSvgElement("polygon", { points: `${areaStart} ${linePoints} ${areaEnd}` }),
      createSvgElement("polyline", { points: linePoints }),
      createSvgElement("circle", { cx: scaleX(markerStep), cy: scaleY(markerValue), r: 3 }),
    ),
  );
}
