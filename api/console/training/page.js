// Training page: upload a dataset, validate it, select classes and submit a training job.

import {
  createIdempotencyHeaders,
  createRestartableTask,
  fetchFile,
  uploadForm,
} from "../common/api.js";
import { createElement, patchChildren } from "../common/dom.js";
import { serviceEvents } from "../common/events.js";
import {
  attachDropHandlers,
  getFormValues,
  renderFrameFields,
  renderOptions,
  renderScanOptionFields,
  renderSelect,
} from "../common/fields.js";
import { markAmbiguousFields } from "../common/frames.js";
import {
  renderButton,
  renderCard,
  renderChips,
  renderError,
  renderLoading,
  renderPageHeading,
  renderWarnings,
} from "../common/widgets.js";
import { fetchVersionList } from "../versions/version-list.js";
import { renderDatasetPicker } from "./dataset-picker.js";
import { buildTrainingRequest, NEW_BASE_MODEL, renderTrainingOptions } from "./options.js";
import { createPreviewPanel } from "./previews.js";
import { renderClassTable, renderReportSummary } from "./report.js";

const MAX_AUTO_REUPLOAD_BYTES = 200e6; // a larger file gets no automatic second dry run

const normaliseClassName = (className) => className.normalize().replace(/\s+/g, " ").toLowerCase();

const wrapWithPreventDefault = (handler) => (event) => {
  event.preventDefault();
  handler();
};

export function mountTrainingPage({ root, signal }) {
  const pickerContainer = createElement("div");
  const pageStatusContainer = createElement("div");
  const reportContainer = createElement("div", { class: "stack" });
  const reportStatusContainer = createElement("div");
  const jobSummary = createElement("p");
  const submitStatusContainer = createElement("div");
  const previewPanel = createPreviewPanel(signal);
  const parentSelect = renderSelect("parent", []);
  let versionList;
  let dataset;
  let report;
  let idempotencyHeaders;
  let selectedClasses = new Set();
  let validatedSelection = null; // the result of serialiseSelection() that `report` applies to

  /** Return true if the selected parent version detects `className`. */
  function isExistingClass(className) {
    const parentVersion =
      parentSelect.value !== NEW_BASE_MODEL &&
      versionList?.versions.get(Number(parentSelect.value || versionList.activeVersion));
    if (!parentVersion) return false;
    return parentVersion.classes.map(normaliseClassName).includes(normaliseClassName(className));
  }

  const getDatasetClasses = () => report?.classes.map(({ name }) => name) ?? [];
  const serialiseSelection = () => JSON.stringify([parentSelect.value, ...selectedClasses]);
  const getValidationStatusContainer = () => (report ? reportStatusContainer : pageStatusContainer);

  /** Upload the dataset and options. `statusContainer` shows progress, then `processingText`. */
  function sendTrainingRequest(taskSignal, statusContainer, processingText, extraFields, headers) {
    const formValues = {
      ...getFormValues(scanOptionsForm),
      ...getFormValues(jobForm),
      ...dataset,
      ...extraFields,
    };
    const showProgress = (fraction) =>
      patchChildren(
        statusContainer,
        renderLoading(fraction < 1 ? "Uploading" : processingText, fraction < 1 && fraction),
      );
    showProgress(0);
    const existingClasses = getDatasetClasses().filter(isExistingClass);
    const { path, fields } = buildTrainingRequest(formValues, selectedClasses, existingClasses);
    return uploadForm(path, fields, { signal: taskSignal, onProgress: showProgress, headers });
  }

  /** Replace the idempotency key, since changed inputs describe a different job. */
  function handleInputChange() {
    idempotencyHeaders = createIdempotencyHeaders();
    patchChildren(submitStatusContainer);
    updatePage();
  }

  function handleClassToggle(className, isChecked) {
    if (isChecked) selectedClasses.add(className);
    else selectedClasses.delete(className);
    handleInputChange();
  }

  async function sendDryRun(taskSignal) {
    const requestedSelection = serialiseSelection();
    const statusContainer = getValidationStatusContainer();
    report = await sendTrainingRequest(taskSignal, statusContainer, "Checking every scan", {
      dry_run: true,
    });
    validatedSelection = requestedSelection;
    patchChildren(pageStatusContainer);
    patchChildren(reportStatusContainer);
  }

  /**
   * Validate the dataset, after replacing it with the result of `loadDataset` if that is provided.
   * The first dry run lists the classes; a second validates the selection against the parent.
   */
  const validateDataset = createRestartableTask(
    signal,
    async (taskSignal, loadDataset) => {
      if (loadDataset) {
        dataset = null;
        report = null;
        selectedClasses = new Set();
        patchChildren(pageStatusContainer, renderLoading("Preparing the dataset"));
        reportSection.hidden = true;
        jobForm.hidden = true;
        dataset = await loadDataset(taskSignal);
      }
      handleInputChange();
      const isFirstRun = !report?.classes.length;
      await sendDryRun(taskSignal);
      if (isFirstRun) {
        selectedClasses = new Set(getDatasetClasses().filter((name) => !isExistingClass(name)));
      }
      updatePage();
      previewPanel.showPreviews(report.previews);
      if (isFirstRun && selectedClasses.size && !(dataset.file?.size > MAX_AUTO_REUPLOAD_BYTES)) {
        await sendDryRun(taskSignal);
        updatePage();
      }
    },
    (error) =>
      patchChildren(
        getValidationStatusContainer(),
        renderError(error, dataset && (() => validateDataset())),
      ),
  );

  const submitJob = createRestartableTask(
    signal,
    async (taskSignal) => {
      if (!selectedClasses.size) throw new Error("select at least one class in the check report");
      const job = await sendTrainingRequest(
        taskSignal,
        submitStatusContainer,
        "Queueing",
        {},
        idempotencyHeaders,
      );
      location.assign(`#/jobs/${job.id}`);
    },
    (error) => patchChildren(submitStatusContainer, renderError(error)),
  );

  const selectDataset = (newDataset) => validateDataset(() => newDataset);

  function selectSampleDataset(className) {
    scanOptionsForm.reset();
    const path = `samples/dataset?show=${className}`;
    validateDataset(async (taskSignal) => ({
      file: await fetchFile(path, `simulated-${className}s.zip`, taskSignal),
    }));
  }

  function updatePage() {
    patchChildren(
      pickerContainer,
      renderDatasetPicker(dataset, selectDataset, selectSampleDataset),
    );
    scanOptionsForm.hidden = !dataset;
    reportSection.hidden = !report;
    jobForm.hidden = !report?.classes.length;
    markAmbiguousFields(scanOptionsForm, report?.problems ?? []);
    if (!report) return;
    patchChildren(
      reportContainer,
      renderReportSummary(report),
      report.classes.length > 0 &&
        renderClassTable(report.classes, isExistingClass, selectedClasses, handleClassToggle),
      renderWarnings(report.warnings),
      createElement(
        "div",
        { class: "actions", "data-key": "revalidate" },
        renderButton("Check again", () => validateDataset(), "small"),
        validatedSelection !== serialiseSelection() &&
          createElement("small", { class: "muted" }, "Not yet checked for these classes."),
      ),
    );
    const summarySuffix =
      parentSelect.value === NEW_BASE_MODEL
        ? ", and no other class."
        : ", and keeps the classes that its parent has.";
    patchChildren(
      jobSummary,
      selectedClasses.size
        ? ["The new version learns ", renderChips([...selectedClasses], 8), summarySuffix]
        : "Select the classes to train, above.",
    );
  }

  const loadParentChoices = createRestartableTask(
    signal,
    async (taskSignal) => {
      versionList = await fetchVersionList(taskSignal);
      const choices = [
        ["", `The live version (now v${versionList.activeVersion})`],
        ...[...versionList.versions.keys()].map((versionNumber) => [
          versionNumber,
          `v${versionNumber}`,
        ]),
        [NEW_BASE_MODEL, "Nothing: train a new base"],
      ];
      patchChildren(parentSelect, renderOptions(choices, parentSelect.value));
      updatePage();
    },
    (error) => patchChildren(pageStatusContainer, renderError(error, loadParentChoices)),
  );

  const scanOptionsForm = createElement(
    "form",
    {
      class: "scan-options",
      onchange: () => validateDataset(),
      onsubmit: wrapWithPreventDefault(validateDataset),
    },
    renderFrameFields(),
    renderScanOptionFields(["Split", "split"]),
  );
  const reportSection = createElement(
    "div",
    { class: "report-columns" },
    renderCard("2. Check report", reportContainer, reportStatusContainer),
    previewPanel.element,
  );
  const jobForm = createElement(
    "form",
    { onchange: handleInputChange, onsubmit: wrapWithPreventDefault(submitJob) },
    renderCard(
      "3. Job",
      renderTrainingOptions(parentSelect),
      submitStatusContainer,
      createElement(
        "div",
        { class: "heading" },
        jobSummary,
        createElement("button", { class: "button primary" }, "Start the job"),
      ),
    ),
  );
  root.append(
    renderPageHeading(
      "Teach",
      "Add classes from labelled scans. Nothing is stored until you start the job.",
    ),
    renderCard("1. Dataset", pickerContainer, scanOptionsForm),
    pageStatusContainer,
    reportSection,
    jobForm,
  );
  attachDropHandlers(root, (file) => selectDataset({ file }));
  serviceEvents.addEventListener("models", loadParentChoices, { signal });
  updatePage();
  loadParentChoices();
}
