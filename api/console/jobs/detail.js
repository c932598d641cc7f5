// Job detail page, updated from the job's event stream.

import { requestJson } from "../common/api.js";
import { openConfirmDialog } from "../common/dialog.js";
import { createElement, patchChildren } from "../common/dom.js";
import { subscribeToEvents } from "../common/events.js";
import { capitaliseText, formatInteger } from "../common/format.js";
import {
  renderButton,
  renderCard,
  renderEmptyState,
  renderError,
  renderLinkButton,
  renderLoading,
  renderNotice,
  renderPageHeading,
  renderProperties,
  renderTimestamp,
  renderVersionLink,
  renderWarnings,
} from "../common/widgets.js";
import { renderEvaluationTable, renderGateTable } from "../versions/scores.js";
import { renderChart } from "./chart.js";
import {
  formatJobDuration,
  renderJobProgress,
  renderJobTitle,
  renderStatusBadge,
} from "./summary.js";

const openCancelDialog = (job) =>
  openConfirmDialog({
    title: "Cancel this job?",
    body: createElement("p", null, "The job stops, creates no version, and cannot be resumed."),
    confirmLabel: "Cancel the job",
    confirmVariant: "danger",
    cancelLabel: "Keep it",
    onConfirm: () => requestJson("POST", `jobs/${job.id}/cancel`),
  });

/** Render the progress of an unfinished `job`, or the result of a finished `job`. */
function renderJobStatus(job) {
  const newJobLink = job.kind !== "evaluation" && renderLinkButton("#/teach", "Start another job");
  if (job.status === "failed")
    return renderNotice("error", "The job failed", createElement("p", null, job.error), newJobLink);
  if (job.status === "cancelled")
    return renderNotice("neutral", "The job was cancelled, and left no version", newJobLink);
  if (job.status !== "succeeded") {
    const queueHint =
      "Jobs start in the order submitted. If no other is running, check that a worker is.";
    return renderCard(
      "Progress",
      renderJobProgress(job),
      job.status === "queued" && createElement("p", { class: "muted" }, queueHint),
    );
  }
  if (job.kind === "evaluation") return null;
  const comparisonQuery = job.parent ? `&against=${job.parent}` : "";
  return renderNotice(
    job.promoted ? "success" : "warning",
    `Version ${job.version} ${job.promoted ? "went live" : "was kept inactive"}`,
    createElement("p", null, `${capitaliseText(job.reason.replace(/^[\w ]+: /, ""))}.`),
    createElement(
      "div",
      { class: "actions" },
      renderLinkButton(`#/versions/${job.version}`, `Open version ${job.version}`),
      renderLinkButton(`#/try?version=${job.version}${comparisonQuery}`, "Try it on a scan"),
    ),
  );
}

function renderTrainingCharts({ curve, steps, kind }, hoveredStep, onHover) {
  const lossNames = new Set(curve.flatMap((point) => Object.keys(point.losses)));
  lossNames.delete("total");
  const renderSeries = (title, getValue) => {
    const points = curve.map((point) => [point.step, getValue(point) ?? 0]);
    return renderChart(title, points, steps, hoveredStep, onHover);
  };
  return renderCard(
    "Training",
    createElement(
      "div",
      { class: "charts" },
      renderSeries("Total loss", (point) => point.losses.total),
      kind === "incremental" &&
        renderSeries("Pseudo labels a scan", (point) => point.pseudo_labels),
      [...lossNames].map((lossName) =>
        renderSeries(
          `${capitaliseText(lossName.replaceAll("_", " "))} loss`,
          (point) => point.losses[lossName],
        ),
      ),
    ),
  );
}

const renderJobProperties = (job) =>
  createElement(
    "section",
    { class: "card", "aria-label": "Details" },
    renderProperties([
      ["Submitted", renderTimestamp(job.created_at)],
      ["Duration", formatJobDuration(job)],
      [
        job.kind === "evaluation" ? "Version" : "Parent",
        job.parent && renderVersionLink(job.parent),
      ],
      [job.kind === "evaluation" ? "Scans" : "Steps", job.steps && formatInteger(job.steps)],
      ["Device", job.device],
      ["Attempts", job.attempts || null],
      ["Source", job.source],
      [
        "Dataset",
        job.dataset &&
          createElement("span", { class: "mono", title: job.dataset }, job.dataset.slice(0, 12)),
      ],
    ]),
  );

export function mountJobDetailPage({ root, resourceId: jobId, signal }) {
  const streamController = new AbortController();
  let job;
  let hoveredStep = null;

  function updatePage() {
    const { metrics } = job;
    patchChildren(
      root,
      renderPageHeading(
        [renderJobTitle(job, 6), renderStatusBadge(job)],
        [
          createElement("a", { href: "#/jobs" }, "Jobs"),
          " / ",
          createElement("span", { class: "mono" }, job.id),
        ],
        !job.finished_at && renderButton("Cancel job", () => openCancelDialog(job), "danger-text"),
      ),
      renderJobStatus(job),
      renderWarnings(job.warnings),
      renderJobProperties(job),
      job.curve.length > 0 && renderTrainingCharts(job, hoveredStep, handleChartHover),
      metrics?.gate && renderCard("The gate's report", renderGateTable(metrics.gate, job.parent)),
      metrics?.classes && renderCard("Scores", renderEvaluationTable(metrics)),
    );
  }

  function handleChartHover(step) {
    hoveredStep = step;
    updatePage();
  }

  function handleConnectionChange(error) {
    if (error?.statusCode === 404) {
      streamController.abort();
      const jobListLink = renderLinkButton("#/jobs", "Show all jobs");
      patchChildren(
        root,
        renderEmptyState("There is no such job", "Check the address.", jobListLink),
      );
    } else if (error && !job) patchChildren(root, renderError(error));
  }

  function handleJobEvent(_eventName, updatedJob) {
    job = updatedJob;
    if (job.finished_at) streamController.abort();
    updatePage();
  }

  patchChildren(root, renderLoading("Loading the job"));
  const eventsPath = `jobs/${encodeURIComponent(jobId)}/events`;
  const streamSignal = AbortSignal.any([signal, streamController.signal]);
  subscribeToEvents(eventsPath, streamSignal, handleJobEvent, handleConnectionChange);
}
