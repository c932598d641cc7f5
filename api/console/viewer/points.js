// Software point rasteriser. Remote desktops and browsers on servers often lack WebGL.

import { findPointsInBox, getClassColour } from "./boxes.js";

const MIN_HEIGHT_COLOUR = [66, 80, 108];
const MAX_HEIGHT_COLOUR = [140, 154, 182];
const MAX_POINT_SIZE = 6; // CSS pixels
const EYE_DOME_STRENGTH = 45;

const packRgb = ([red, green, blue]) => red | (green << 8) | (blue << 16);

/**
 * Return a packed colour for each point of `cloud`: the class colour of the first of `boxes` that
 * contains the point, else its scanned colour, else a colour for its height.
 */
export function computePointColours(cloud, boxes) {
  const { xyz, pointCount, rgb, minBound, maxBound } = cloud;
  const colourMap = Array.from({ length: 256 }, (_, level) =>
    packRgb(
      MIN_HEIGHT_COLOUR.map(
        (value, channel) => value + ((MAX_HEIGHT_COLOUR[channel] - value) * level) / 255,
      ),
    ),
  );
  const colours = new Uint32Array(pointCount);
  const minZ = minBound[2];
  const levelsPerMetre = 255 / (maxBound[2] - minZ || 1);
  for (let index = 0; index < pointCount; index++) {
    const level = Math.min(255, Math.max(0, (xyz[3 * index + 2] - minZ) * levelsPerMetre));
    colours[index] = rgb ? packRgb(rgb[index]) : colourMap[level | 0];
  }
  for (const box of boxes.toReversed()) {
    const colour = packRgb(getClassColour(box.label));
    box.pointIndices ??= findPointsInBox(box, cloud);
    for (const index of box.pointIndices) colours[index] = colour;
  }
  return colours;
}

/**
 * Draw each point with z <= `maxZ` into `framebuffer` as a depth-tested square of at most
 * `maxPointSize` pixels. Squares larger than 3 pixels omit their corner pixels.
 */
function rasterisePoints(framebuffer, cloud, colours, projection, maxZ, maxPointSize) {
  const { width, height, pixels, inverseDepth } = framebuffer;
  const { xyz, pointCount, radius } = cloud;
  const {
    right: [rightX, rightY],
    up: [upX, upY, upZ],
    forward: [forwardX, forwardY, forwardZ],
    position: [cameraX, cameraY, cameraZ],
    focalLength,
    nearPlane,
  } = projection;
  const pointSpacing = (1.3 * radius) / Math.sqrt(pointCount);
  for (let index = 0; index < pointCount; index++) {
    if (xyz[3 * index + 2] > maxZ) continue;
    const x = xyz[3 * index] - cameraX;
    const y = xyz[3 * index + 1] - cameraY;
    const z = xyz[3 * index + 2] - cameraZ;
    const depth = forwardX * x + forwardY * y + forwardZ * z;
    if (depth < nearPlane) continue;
    const scale = focalLength / depth;
    const pointSize = Math.min(maxPointSize, Math.ceil(pointSpacing * scale));
    const left = Math.floor((width - pointSize) / 2 + scale * (rightX * x + rightY * y));
    const top = Math.floor((height - pointSize) / 2 - scale * (upX * x + upY * y + upZ * z));
    if (left < 0 || top < 0 || left + pointSize > width || top + pointSize > height) continue;
    const pointInverseDepth = 1 / depth;
    for (let row = top; row < top + pointSize; row++) {
      const inset = pointSize > 3 && (row === top || row === top + pointSize - 1) ? 1 : 0;
      const startIndex = row * width + left + inset;
      const endIndex = startIndex + pointSize - 2 * inset;
      for (let pixelIndex = startIndex; pixelIndex < endIndex; pixelIndex++) {
        if (pointInverseDepth > inverseDepth[pixelIndex]) {
          inverseDepth[pixelIndex] = pointInverseDepth;
          pixels[pixelIndex] = colours[index];
        }
      }
    }
  }
}

/** Darken each pixel by its depth behind the four neighbours that are `radius` pixels away. */
function applyEyeDomeLighting({ width, pixels, inverseDepth }, radius) {
  const rowOffset = radius * width;
  for (let pixelIndex = rowOffset; pixelIndex < pixels.length - rowOffset; pixelIndex++) {
    const centerInverseDepth = inverseDepth[pixelIndex];
    if (!centerInverseDepth) continue;
    const neighbourSum =
      Math.max(centerInverseDepth, inverseDepth[pixelIndex - radius]) +
      Math.max(centerInverseDepth, inverseDepth[pixelIndex + radius]) +
      Math.max(centerInverseDepth, inverseDepth[pixelIndex - rowOffset]) +
      Math.max(centerInverseDepth, inverseDepth[pixelIndex + rowOffset]);
    const occlusion = neighbourSum / centerInverseDepth - 4;
    const brightness = (90 + 166 / (1 + EYE_DOME_STRENGTH * occlusion)) | 0;
    const colour = pixels[pixelIndex];
    pixels[pixelIndex] =
      0xff000000 |
      ((((colour & 0xff00ff) * brightness) >>> 8) & 0xff00ff) |
      ((((colour & 0xff00) * brightness) >>> 8) & 0xff00);
  }
}

/** Return a function that draws a cloud on `canvas`, at `pixelRatio` pixels per CSS pixel. */
export function createPointRenderer(canvas) {
  let framebuffer = {}; // `inverseDepth` is 1 / depth for each pixel, or 0 for the background
  return (cloud, colours, camera, maxZ, pixelRatio) => {
    const width = Math.round(canvas.clientWidth * pixelRatio);
    const height = Math.round(canvas.clientHeight * pixelRatio);
    if (framebuffer.width !== width || framebuffer.height !== height) {
      const image = new ImageData(width, height);
      const pixels = new Uint32Array(image.data.buffer);
      framebuffer = { width, height, image, pixels, inverseDepth: new Float32Array(pixels.length) };
      Object.assign(canvas, { width, height });
    }
    framebuffer.pixels.fill(0);
    framebuffer.inverseDepth.fill(0);
    const projection = camera.getProjection(width, height);
    const maxPointSize = Math.round(MAX_POINT_SIZE * pixelRatio);
    rasterisePoints(framebuffer, cloud, colours, projection, maxZ, maxPointSize);
    applyEyeDomeLighting(framebuffer, Math.round(2 * pixelRatio));
    canvas.getContext("2d").putImageData(framebuffer.image, 0, 0);
  };
}
