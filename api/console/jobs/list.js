// Job list page, with a status filter and pagination.

import { createRestartableTask, requestJson } from "../common/api.js";
import { createElement, patchChildren } from "../common/dom.js";
import { serviceEvents } from "../common/events.js";
import { capitaliseText, formatPercent } from "../common/format.js";
import { CursorPaginator } from "../common/pagination.js";
import {
  renderBadge,
  renderEmptyState,
  renderError,
  renderLinkButton,
  renderLoading,
  renderPageHeading,
  renderTable,
  renderTimestamp,
  renderVersionLink,
} from "../common/widgets.js";
import {
  formatJobDuration,
  renderJobProgress,
  renderJobTitle,
  renderStatusBadge,
  VARIANTS_BY_STATUS,
} from "./summary.js";

const PAGE_SIZE = 20;

function renderJobResult(job) {
  if (!job.finished_at) return renderJobProgress(job);
  if (job.status !== "succeeded")
    return createElement("span", { class: "truncated", title: job.reason }, job.reason);
  if (job.kind === "evaluation") return `mAP@0.25 ${formatPercent(job.metrics.map25)}`;
  const promotionBadge = job.promoted
    ? renderBadge("Went live", "success")
    : renderBadge("Kept inactive", "warning");
  return createElement(
    "span",
    { class: "chips", title: job.reason },
    renderVersionLink(job.version),
    promotionBadge,
  );
}

const JOB_COLUMNS = [
  [
    "Job",
    (job) =>
      createElement("a", { href: `#/jobs/${job.id}`, class: "row-link" }, renderJobTitle(job, 3)),
  ],
  ["Status", renderStatusBadge],
  ["Progress or result", renderJobResult, "wide"],
  ["Submitted", (job) => renderTimestamp(job.created_at), "nowrap"],
  ["Duration", (job) => formatJobDuration(job) ?? "–", "number"],
  ["ID", (job) => createElement("span", { class: "mono muted" }, job.id.slice(0, 8)), "number"],
];

const renderStatusFilter = (statusFilter) =>
  createElement(
    "nav",
    { class: "segmented-control", "aria-label": "Status" },
    ["", ...Object.keys(VARIANTS_BY_STATUS)].map((status) =>
      createElement(
        "a",
        {
          href: status ? `#/jobs?status=${status}` : "#/jobs",
          "aria-current": status === statusFilter && "true",
        },
        capitaliseText(status || "all"),
      ),
    ),
  );

const renderEmptyJobList = (statusFilter) =>
  statusFilter
    ? renderEmptyState(
        `No ${statusFilter} jobs`,
        "Jobs appear here as they change.",
        renderLinkButton("#/jobs", "Show all jobs"),
      )
    : renderEmptyState(
        "No jobs yet",
        "Teach a class from your own scans, or from a simulated sample.",
        renderLinkButton("#/teach", "Teach a class", "primary"),
        renderLinkButton("#/try", "Try a scan first"),
      );

export function mountJobListPage({ root, query, signal }) {
  const statusFilter = query.get("status") ?? "";
  const paginator = new CursorPaginator("jobs", PAGE_SIZE);
  const statusByJobId = new Map();
  let jobPage = { jobs: [] };

  const updatePage = (...content) =>
    patchChildren(
      root,
      renderPageHeading(
        "Jobs",
        "Training and evaluation, newest first.",
        renderStatusFilter(statusFilter),
        renderLinkButton("#/teach", "Teach", "primary"),
      ),
      content,
    );

  function updateJobList() {
    const jobList = jobPage.jobs.length
      ? renderTable(JOB_COLUMNS, jobPage.jobs, (job) => job.id)
      : renderEmptyJobList(statusFilter);
    updatePage(
      createElement("section", { class: "card flush" }, jobList),
      paginator.renderControls(jobPage.next, loadJobs),
    );
  }

  const loadJobs = createRestartableTask(
    signal,
    async (taskSignal) => {
      const path = paginator.buildPath({ status: statusFilter });
      jobPage = await requestJson("GET", path, { signal: taskSignal });
      updateJobList();
    },
    (error) => updatePage(renderError(error, loadJobs)),
  );

  /** Reload the list if `updatedJob` is new or changed status; otherwise update only its row. */
  function handleJobEvent({ detail: updatedJob }) {
    const hasStatusChanged = statusByJobId.get(updatedJob.id) !== updatedJob.status;
    statusByJobId.set(updatedJob.id, updatedJob.status);
    if (hasStatusChanged) return loadJobs();
    const listedJob = jobPage.jobs.find((job) => job.id === updatedJob.id);
    if (!listedJob) return;
    Object.assign(listedJob, updatedJob);
    updateJobList();
  }

  serviceEvents.addEventListener("job", handleJobEvent, { signal });
  serviceEvents.addEventListener("models", loadJobs, { signal });
  updatePage(renderLoading("Loading jobs"));
  loadJobs();
}
