// Perspective orbit camera. Distances are in metres, angles are in radians, and z is up.

const FOCAL_LENGTH = 1.5; // in viewport heights

export const computeDotProduct = (left, right) =>
  left[0] * right[0] + left[1] * right[1] + left[2] * right[2];

/** Return `point + scale * vector`. */
export const addScaledVector = (point, vector, scale) =>
  point.map((value, axisIndex) => value + vector[axisIndex] * scale);

const subtractVectors = (left, right) => addScaledVector(left, right, -1);

const clampValue = (value, minValue, maxValue) => Math.min(maxValue, Math.max(minValue, value));

/** Dispatches "change" after each movement, so that several viewports can share a camera. */
export class OrbitCamera extends EventTarget {
  #updatePose(changes) {
    Object.assign(this, changes).dispatchEvent(new Event("change"));
  }

  /** Reset the pose so that the whole of `cloud` is visible. */
  fitToCloud(cloud) {
    this.sceneRadius = cloud.radius;
    this.#updatePose({
      target: cloud.center,
      yaw: cloud.initialYaw,
      pitch: 0.5,
      distance: 2.7 * cloud.radius,
    });
  }

  setTopView() {
    this.#updatePose({ pitch: Math.PI / 2 });
  }

  /** Center the view on the sphere at `target`, from a distance proportional to `radius`. */
  focusOnSphere(target, radius) {
    this.#updatePose({ target, distance: 5 * radius });
  }

  /** Rotate about the target by `angleX` (drag right) and `angleY` (drag down). */
  orbitTarget(angleX, angleY) {
    this.#updatePose({
      yaw: this.yaw - angleX,
      pitch: clampValue(this.pitch + angleY, -Math.PI / 2, Math.PI / 2),
    });
  }

  /** Move the scene right by `deltaX` and down by `deltaY`, both in viewport heights. */
  panView(deltaX, deltaY) {
    const { right, up } = this.#getBasis();
    const scale = this.distance / FOCAL_LENGTH;
    this.#updatePose({
      target: addScaledVector(
        addScaledVector(this.target, right, -deltaX * scale),
        up,
        deltaY * scale,
      ),
    });
  }

  /** Multiply the distance to the target by `factor`, within limits set by the scene radius. */
  zoomView(factor) {
    this.#updatePose({
      distance: clampValue(this.distance * factor, this.sceneRadius / 500, this.sceneRadius * 30),
    });
  }

  #getBasis() {
    const cosYaw = Math.cos(this.yaw);
    const sinYaw = Math.sin(this.yaw);
    const cosPitch = Math.cos(this.pitch);
    const sinPitch = Math.sin(this.pitch);
    return {
      right: [-sinYaw, cosYaw, 0],
      up: [-cosYaw * sinPitch, -sinYaw * sinPitch, cosPitch],
      forward: [-cosYaw * cosPitch, -sinYaw * cosPitch, -sinPitch],
    };
  }

  /** Return the perspective projection onto a viewport of `width` by `height` pixels. */
  getProjection(width, height) {
    const { right, up, forward } = this.#getBasis();
    const position = addScaledVector(this.target, forward, -this.distance);
    const focalLength = FOCAL_LENGTH * Math.min(height, width / 1.2);
    const nearPlane = this.distance / 50;
    const transformToCameraFrame = (point) =>
      [right, up, forward].map((axis) => computeDotProduct(axis, subtractVectors(point, position)));
    const projectToPixel = ([x, y, depth]) => [
      width / 2 + (focalLength * x) / depth,
      height / 2 - (focalLength * y) / depth,
    ];
    const clipToNearPlane = (endpoint, oppositeEndpoint) => {
      if (endpoint[2] >= nearPlane) return endpoint;
      const direction = subtractVectors(oppositeEndpoint, endpoint);
      return addScaledVector(endpoint, direction, (nearPlane - endpoint[2]) / direction[2]);
    };
    return {
      right,
      up,
      forward,
      position,
      focalLength,
      nearPlane,
      /** Return the pixel coordinates of `point`, or null if it is behind the near plane. */
      projectPoint(point) {
        const cameraPoint = transformToCameraFrame(point);
        return cameraPoint[2] < nearPlane ? null : projectToPixel(cameraPoint);
      },
      /** Return SVG path data for the segment between two points, clipped to the near plane. */
      projectSegment(startPoint, endPoint) {
        const start = transformToCameraFrame(startPoint);
        const end = transformToCameraFrame(endPoint);
        if (start[2] < nearPlane && end[2] < nearPlane) return "";
        const startPixel = projectToPixel(clipToNearPlane(start, end));
        const endPixel = projectToPixel(clipToNearPlane(end, start));
        return `M${startPixel}L${endPixel}`;
      },
    };
  }
}
