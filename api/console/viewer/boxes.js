// Box geometry and class colours. A box is {label, score, center, axes, size} in the view frame:
// metres, z up.

import { addScaledVector, computeDotProduct } from "./camera.js";

const CLASS_PALETTE = [
  [255, 176, 59],
  [84, 214, 140],
  [255, 112, 150],
  [94, 190, 255],
  [196, 148, 255],
  [240, 228, 96],
  [72, 222, 214],
  [255, 133, 92],
  [172, 222, 88],
  [244, 146, 236],
  [150, 164, 255],
  [222, 186, 150],
];
const colourByLabel = new Map();

/** Return the RGB colour of `label`. Colours are assigned on first use and cached until reload. */
export function getClassColour(label) {
  if (!colourByLabel.has(label)) {
    colourByLabel.set(label, CLASS_PALETTE[colourByLabel.size % CLASS_PALETTE.length]);
  }
  return colourByLabel.get(label);
}

export const getClassColourStyle = (label) => `--class-colour: rgb(${getClassColour(label)})`;

const computeAxesFromYaw = (yaw) => [
  [Math.cos(yaw), Math.sin(yaw), 0],
  [-Math.sin(yaw), Math.cos(yaw), 0],
  [0, 0, 1],
];

/** Return a copy of `box` with `axes` computed from its yaw. `box` must be in the view frame. */
export const addBoxAxes = (box) => ({ ...box, axes: computeAxesFromYaw(box.yaw) });

/** Transform a box from the scan's frame and unit with the 4x4 matrix `viewFromScan`. */
export function transformToViewFrame({ label, score, center, size, yaw, rotation }, viewFromScan) {
  const affineRows = viewFromScan.slice(0, 3);
  const metresPerUnit = Math.hypot(...affineRows[0].slice(0, 3));
  const transformAxis = (axisIndex) => {
    const scanAxis = rotation.map((row) => row[axisIndex]);
    return affineRows.map((row) => computeDotProduct(row, scanAxis) / metresPerUnit);
  };
  return {
    label,
    score,
    center: affineRows.map((row) => computeDotProduct(row, center) + row[3]),
    size: size.map((length) => length * metresPerUnit),
    axes: rotation ? [0, 1, 2].map(transformAxis) : computeAxesFromYaw(yaw),
  };
}

/** Return a box's 12 edges as corner pairs. Bit i of `cornerIndex` selects the side on axis i. */
export function getBoxEdges({ center, axes, size }) {
  const getCorner = (cornerIndex) =>
    axes.reduce(
      (point, axis, axisIndex) =>
        addScaledVector(point, axis, (((cornerIndex >> axisIndex) & 1) - 0.5) * size[axisIndex]),
      center,
    );
  return [0, 1, 2, 3, 4, 5, 6, 7].flatMap((cornerIndex) =>
    [1, 2, 4]
      .filter((axisBit) => !(cornerIndex & axisBit))
      .map((axisBit) => [getCorner(cornerIndex), getCorner(cornerIndex | axisBit)]),
  );
}

/** Return the indices of the points in `xyz` that are inside the box. */
export function findPointsInBox({ center, axes, size }, { xyz, pointCount }) {
  // Project each point onto the box's length, width and height axes, relative to its center.
  const [[lengthX, lengthY, lengthZ], [widthX, widthY, widthZ], [heightX, heightY, heightZ]] = axes;
  const [lengthOffset, widthOffset, heightOffset] = axes.map((axis) =>
    computeDotProduct(axis, center),
  );
  const [halfLength, halfWidth, halfHeight] = size.map((length) => length / 2);
  const pointIndices = [];
  for (let index = 0; index < pointCount; index++) {
    const x = xyz[3 * index];
    const y = xyz[3 * index + 1];
    const z = xyz[3 * index + 2];
    if (
      Math.abs(lengthX * x + lengthY * y + lengthZ * z - lengthOffset) <= halfLength &&
      Math.abs(widthX * x + widthY * y + widthZ * z - widthOffset) <= halfWidth &&
      Math.abs(heightX * x + heightY * y + heightZ * z - heightOffset) <= halfHeight
    )
      pointIndices.push(index);
  }
  return pointIndices;
}
