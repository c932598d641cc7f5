// Point cloud viewer: side-by-side viewports that share a camera and a toolbar.

import { createElement } from "../common/dom.js";
import { renderButton } from "../common/widgets.js";
import { OrbitCamera } from "./camera.js";
import { CONTROLS_HELP_TEXT } from "./controls.js";
import { Viewport } from "./viewport.js";

export class Viewer {
  camera = new OrbitCamera();
  #viewports = [];
  #viewportContainer = createElement("div", { class: "viewports" });
  #clipHeightSlider = createElement("input", {
    type: "range",
    min: 0.05,
    max: 1,
    step: 0.01,
    value: 1,
    oninput: () => this.#updateViewports(),
  });
  #scene = {};

  constructor(signal) {
    this.signal = signal;
    this.element = createElement(
      "div",
      { class: "viewer", hidden: true },
      this.#viewportContainer,
      createElement(
        "div",
        { class: "toolbar" },
        renderButton("Reset view", () => this.camera.fitToCloud(this.#scene.cloud), "small"),
        renderButton("From above", () => this.camera.setTopView(), "small"),
        createElement(
          "label",
          { title: "Hide the points above a height, such as a ceiling" },
          "Height",
          this.#clipHeightSlider,
        ),
        createElement("small", null, CONTROLS_HELP_TEXT),
      ),
    );
  }

  /** Show `cloud` in a viewport per pane ({title, boxes}). A new `cloud` resets the camera. */
  setScene(cloud, panes, highlightedBox = null) {
    if (cloud !== this.#scene.cloud) {
      this.#clipHeightSlider.value = 1;
      this.camera.fitToCloud(cloud);
    }
    this.#scene = { cloud, panes, highlightedBox };
    this.element.hidden = false;
    while (this.#viewports.length < panes.length) {
      this.#viewports.push(new Viewport(this.camera, this.signal));
      this.#viewportContainer.append(this.#viewports.at(-1).element);
    }
    this.#updateViewports();
  }

  #updateViewports() {
    const { cloud, panes, highlightedBox } = this.#scene;
    const { minBound, maxBound } = cloud;
    const heightFraction = this.#clipHeightSlider.valueAsNumber;
    const maxZ =
      heightFraction < 1 ? minBound[2] + heightFraction * (maxBound[2] - minBound[2]) : Infinity;
    this.#viewports.forEach((viewport, index) => {
      viewport.element.hidden = index >= panes.length;
      if (index < panes.length) viewport.setScene({ cloud, ...panes[index], highlightedBox, maxZ });
    });
  }
}
