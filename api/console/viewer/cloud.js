// Point cloud with its bounds and initial camera yaw. Coordinates are in metres, z up.

const MAX_SAMPLED_POINTS = 4000; // points used to estimate the bounds

const computeMean = (points, axisIndex) =>
  points.reduce((sum, point) => sum + point[axisIndex], 0) / (points.length || 1);

/** Build a cloud from a scan preview. The bounds are the 0.5th and 99.5th percentiles. */
export function createPointCloud({ points, colours }) {
  const pointCount = points.length;
  const xyz = new Float32Array(3 * pointCount);
  points.forEach((point, index) => xyz.set(point, 3 * index));
  const sampleStride = Math.ceil(pointCount / MAX_SAMPLED_POINTS);
  const sampledPoints = points.filter((_, index) => index % sampleStride === 0);
  const sortedCoordinates = [0, 1, 2].map((axisIndex) =>
    Float32Array.from(sampledPoints, (point) => point[axisIndex]).sort(),
  );
  const outlierCount = Math.floor(sampledPoints.length / 200);
  const minBound = sortedCoordinates.map((values) => values.at(outlierCount));
  const maxBound = sortedCoordinates.map((values) => values.at(-1 - outlierCount));
  const center = minBound.map((value, axisIndex) => (value + maxBound[axisIndex]) / 2);
  const radius =
    Math.hypot(...maxBound.map((value, axisIndex) => value - minBound[axisIndex])) / 2 || 1;
  // The upper points are mostly walls. A camera offset from their centroid towards the centroid of
  // the lower points is on the side where walls occlude the least.
  const lowerPoints = sampledPoints.filter((point) => point[2] < center[2]);
  const upperPoints = sampledPoints.filter((point) => point[2] >= center[2]);
  const initialYaw = Math.atan2(
    computeMean(lowerPoints, 1) - computeMean(upperPoints, 1),
    computeMean(lowerPoints, 0) - computeMean(upperPoints, 0),
  );
  return { xyz, pointCount, rgb: colours, minBound, maxBound, center, radius, initialYaw };
}
