// Detection page: run detection on a scan with a model version, or compare two versions.

import { createRestartableTask, fetchFile, uploadForm } from "../common/api.js";
import { createElement, patchChildren } from "../common/dom.js";
import { serviceEvents } from "../common/events.js";
import {
  attachDropHandlers,
  getFormValues,
  renderField,
  renderFileButton,
  renderFrameFields,
  renderOptions,
  renderScanOptionFields,
  renderSelect,
} from "../common/fields.js";
import { formatCount, formatInteger } from "../common/format.js";
import { describeFrame, markAmbiguousFields } from "../common/frames.js";
import {
  renderButton,
  renderEmptyState,
  renderError,
  renderLoading,
  renderProperties,
  renderUserText,
  renderWarnings,
} from "../common/widgets.js";
import { fetchVersionList } from "../versions/version-list.js";
import { transformToViewFrame } from "../viewer/boxes.js";
import { createPointCloud } from "../viewer/cloud.js";
import { Viewer } from "../viewer/viewer.js";
import { renderDetectionList } from "./detections.js";

const MIN_SCORE = 0.05; // sent as `min_score`; the threshold slider then filters in the browser
const FIRST_SAMPLE_SEED = 6;

let scanFile = null; // module state, so that it persists across page navigations
let sampleCount = 0;

/** Create the `version` and `against` selects. `query` provides their initial values. */
function createVersionSelects(query, signal, onError) {
  const createSelect = (name, defaultLabel) => {
    const defaultChoice = ["", defaultLabel];
    const requestedVersion = query.get(name);
    const requestedChoices = requestedVersion ? [[requestedVersion, `v${requestedVersion}`]] : [];
    const element = renderSelect(name, [defaultChoice, ...requestedChoices], requestedVersion);
    return { element, defaultChoice };
  };
  const versionSelect = createSelect("version", "Live");
  const comparisonSelect = createSelect("against", "None");
  const loadVersionChoices = createRestartableTask(
    signal,
    async (taskSignal) => {
      const { versions, activeVersion } = await fetchVersionList(taskSignal);
      const choices = [...versions.keys()].map((versionNumber) => [
        versionNumber,
        `v${versionNumber}${versionNumber === activeVersion ? " (live)" : ""}`,
      ]);
      for (const { element, defaultChoice } of [versionSelect, comparisonSelect]) {
        patchChildren(element, renderOptions([defaultChoice, ...choices], element.value));
      }
    },
    onError,
  );
  serviceEvents.addEventListener("models", loadVersionChoices, { signal });
  loadVersionChoices();
  return createElement(
    "div",
    { class: "field-pair" },
    renderField("Version", versionSelect.element),
    renderField("Compare with", comparisonSelect.element),
  );
}

export function mountDetectionPage({ root, query, signal, isAdmin }) {
  const viewer = new Viewer(signal);
  const scanSummary = createElement("div", { class: "scan-summary" });
  const resultsContainer = createElement("div", { class: "stack" });
  const statusOverlay = createElement("div", { class: "overlay" });
  const thresholdSlider = createElement("input", {
    type: "range",
    min: MIN_SCORE,
    max: 0.95,
    step: 0.01,
    value: 0.5,
    oninput: () => updatePage(),
  });
  const thresholdLabel = createElement("span", { class: "number" });
  let scan = null; // {file, options, cloud, totalPointCount, viewFromScan}
  let results = []; // {response, boxes} for each version, with `boxes` in the view frame

  function updatePage(highlightedBox = null) {
    const scoreThreshold = thresholdSlider.valueAsNumber;
    patchChildren(thresholdLabel, scoreThreshold.toFixed(2));
    if (!scan) return;
    const { file, cloud, totalPointCount } = scan;
    const panes = results.map(({ response, boxes }) => ({
      response,
      title: `Version ${response.version}`,
      boxes: boxes.filter((box) => box.score >= scoreThreshold),
    }));
    const zoomToBox = (box) => viewer.camera.focusOnSphere(box.center, Math.hypot(...box.size) / 2);
    const downsamplingSuffix =
      cloud.pointCount < totalPointCount ? `, ${formatInteger(cloud.pointCount)} drawn` : "";
    const isBlank = totalPointCount === 0;
    if (isBlank) viewer.element.hidden = true;
    else viewer.setScene(cloud, panes, highlightedBox);
    patchChildren(
      scanSummary,
      createElement("strong", { class: "file-name" }, renderUserText(file.name)),
      createElement(
        "p",
        { class: "muted note" },
        formatCount(totalPointCount, "point"),
        downsamplingSuffix,
      ),
      !isBlank && renderProperties(describeFrame(results[0].response)),
    );
    patchChildren(
      resultsContainer,
      renderWarnings([...new Set(results.flatMap(({ response }) => response.warnings))]),
      panes.map((pane) => renderDetectionList(pane, scoreThreshold, scan, updatePage, zoomToBox)),
    );
  }

  function showError(error) {
    scan = null;
    viewer.element.hidden = true;
    patchChildren(scanSummary);
    patchChildren(resultsContainer);
    patchChildren(statusOverlay, renderError(error, scanFile && (() => runDetection())));
    markAmbiguousFields(optionsForm, [error])[0]?.focus();
  }

  /** Parse `scanFile` with POST /preview. Reuse `scan` if the file and `scanOptions` match it. */
  async function loadScan(scanOptions, taskSignal) {
    const hasSameOptions = JSON.stringify(scan?.options) === JSON.stringify(scanOptions);
    if (scan?.file === scanFile && hasSameOptions) return scan;
    const showProgress = (fraction) =>
      patchChildren(statusOverlay, renderLoading("Reading the scan", fraction < 1 && fraction));
    const preview = await uploadForm(
      "preview",
      { file: scanFile, ...scanOptions },
      { signal: taskSignal, onProgress: showProgress },
    );
    return {
      file: scanFile,
      options: scanOptions,
      cloud: createPointCloud(preview),
      totalPointCount: preview.total,
      viewFromScan: preview.view_from_scan,
    };
  }

  /** Run detection on `scanFile`, after replacing it with the result of `loadFile` if provided. */
  const runDetection = createRestartableTask(
    signal,
    async (taskSignal, loadFile) => {
      if (!loadFile && !scanFile) return;
      emptyState.remove();
      markAmbiguousFields(optionsForm, []);
      patchChildren(statusOverlay, renderLoading("Reading the scan"));
      if (loadFile) scanFile = await loadFile(taskSignal);
      const { version, against: comparisonVersion, ...scanOptions } = getFormValues(optionsForm);
      const loadedScan = await loadScan(scanOptions, taskSignal);
      patchChildren(statusOverlay, renderLoading("Detecting"));
      const versionNumbers = comparisonVersion ? [version, comparisonVersion] : [version];
      const responses = await Promise.all(
        versionNumbers.map((versionNumber) =>
          uploadForm(
            "detect",
            { file: scanFile, ...scanOptions, version: versionNumber, min_score: MIN_SCORE },
            { signal: taskSignal },
          ),
        ),
      );
      scan = loadedScan;
      results = responses.map((response) => ({
        response,
        boxes: response.boxes.map((box) => transformToViewFrame(box, loadedScan.viewFromScan)),
      }));
      patchChildren(
        statusOverlay,
        scan.totalPointCount === 0 &&
          renderEmptyState("The scan is blank", "No ray has a return, so there is nothing to draw."),
      );
      updatePage();
    },
    showError,
  );

  const selectFile = (file) => runDetection(() => file);

  function selectSampleScan() {
    const seed = FIRST_SAMPLE_SEED + sampleCount++;
    for (const control of scanOptionFields.querySelectorAll("[name]")) control.value = "";
    runDetection((taskSignal) =>
      fetchFile(`samples/scan?seed=${seed}`, `simulated-room-${seed}.npy`, taskSignal),
    );
  }

  const scanOptionFields = createElement(
    "div",
    { class: "field-group" },
    renderFrameFields(),
    renderScanOptionFields(["Format", "format", "By its extension"]),
  );
  const optionsForm = createElement(
    "form",
    {
      class: "field-group",
      onchange: () => runDetection(),
      onsubmit: (event) => event.preventDefault(),
    },
    isAdmin && createVersionSelects(query, signal, showError),
    scanOptionFields,
  );
  const emptyState = renderEmptyState(
    "Drop a scan here",
    "Or choose a point cloud, a depth image or a mesh, or take a simulated room. " +
      "Nothing that you try is stored.",
    renderButton("Show me a sample", selectSampleScan, "primary"),
  );
  root.classList.add("detection-page");
  root.append(
    createElement(
      "aside",
      { class: "stack" },
      createElement("h1", null, "Try it"),
      createElement(
        "div",
        { class: "actions" },
        renderFileButton("Choose a scan", selectFile),
        renderButton("Take a sample", selectSampleScan),
      ),
      scanSummary,
      optionsForm,
      createElement(
        "div",
        { class: "field" },
        createElement(
          "label",
          null,
          createElement("span", { class: "heading" }, "Score threshold", thresholdLabel),
          thresholdSlider,
        ),
      ),
      resultsContainer,
    ),
    createElement("div", { class: "viewer-container" }, emptyState, viewer.element, statusOverlay),
  );
  attachDropHandlers(root, selectFile);
  updatePage();
  runDetection();
}
