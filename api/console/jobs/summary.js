// A job's title, status, duration and progress, shared by the list and detail pages.

import { createElement } from "../common/dom.js";
import {
  capitaliseText,
  formatDuration,
  formatElapsedTime,
  formatInteger,
} from "../common/format.js";
import { renderBadge, renderChips } from "../common/widgets.js";

export const VARIANTS_BY_STATUS = {
  queued: "neutral",
  running: "info",
  succeeded: "success",
  failed: "error",
  cancelled: "neutral",
};

export const renderStatusBadge = (job) =>
  renderBadge(capitaliseText(job.status), VARIANTS_BY_STATUS[job.status]);

export function renderJobTitle(job, maxClassCount) {
  if (job.kind === "evaluation") return `Evaluate v${job.parent}`;
  if (!job.classes.length) return "Retire classes";
  return [
    job.kind === "base" ? "Train a base " : "Teach ",
    renderChips(job.classes, maxClassCount),
  ];
}

export const formatJobDuration = (job) =>
  job.started_at && formatElapsedTime(job.started_at, job.finished_at);

function formatJobStage(job) {
  if (job.status === "queued") return job.attempts ? "Waiting to resume" : "Waiting for a worker";
  if (job.phase === "preparing") return "Preparing scans";
  if (job.phase === "labelling") return "Generating labels";
  if (!job.steps || job.step >= job.steps) {
    return job.kind === "evaluation" ? "Finishing" : "The gate is evaluating the version";
  }
  if (!job.step) return "Preparing scans";
  const etaSuffix = job.eta_seconds === null ? "" : ` · ${formatDuration(job.eta_seconds)} left`;
  const unit = job.kind === "evaluation" ? "Scan" : "Step";
  return `${unit} ${formatInteger(job.step)} of ${formatInteger(job.steps)}${etaSuffix}`;
}

export const renderJobProgress = (job) =>
  createElement(
    "div",
    { class: "progress" },
    createElement("progress", { value: job.progress, "aria-label": "Progress" }),
    createElement("span", { class: "muted" }, formatJobStage(job)),
  );
