// Pointer and keyboard controls for the orbit camera.

const KEY_ORBIT_STEP = 0.12; // radians
const KEY_PAN_STEP = 0.05; // viewport heights
const KEY_ZOOM_FACTOR = 1.15;
const DIRECTIONS_BY_ARROW_KEY = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
};

export const CONTROLS_HELP_TEXT =
  "Drag or arrow keys to orbit · Shift to pan · scroll or + − to zoom";

/** Move `camera` on input events from `element`. A double click or the 0 key calls `onReset`. */
export function attachOrbitControls(element, camera, onReset) {
  let previousEvent = null; // null unless a drag is in progress
  element.onpointerdown = (event) => {
    element.setPointerCapture(event.pointerId);
    previousEvent = event;
  };
  element.onlostpointercapture = () => (previousEvent = null);
  element.onpointermove = (event) => {
    if (event.pointerId !== previousEvent?.pointerId) return;
    const deltaX = (event.clientX - previousEvent.clientX) / element.clientHeight;
    const deltaY = (event.clientY - previousEvent.clientY) / element.clientHeight;
    previousEvent = event;
    if (event.shiftKey || event.buttons > 1) camera.panView(deltaX, deltaY);
    else camera.orbitTarget(4 * deltaX, 4 * deltaY);
  };
  element.oncontextmenu = (event) => event.preventDefault();
  element.ondblclick = onReset;
  element.onwheel = (event) => {
    event.preventDefault();
    camera.zoomView(Math.exp(event.deltaY / 600));
  };
  element.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const [directionX, directionY] = DIRECTIONS_BY_ARROW_KEY[event.key] ?? [];
    if (directionX === undefined) {
      if (event.key === "+" || event.key === "=") camera.zoomView(1 / KEY_ZOOM_FACTOR);
      else if (event.key === "-") camera.zoomView(KEY_ZOOM_FACTOR);
      else if (event.key === "0") onReset();
      else return;
    } else if (event.shiftKey) camera.panView(KEY_PAN_STEP * directionX, KEY_PAN_STEP * directionY);
    else camera.orbitTarget(KEY_ORBIT_STEP * directionX, KEY_ORBIT_STEP * directionY);
    event.preventDefault();
  };
}
