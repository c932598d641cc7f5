// Activation history panel.

import { createRestartableTask, requestJson } from "../common/api.js";
import { createElement, patchChildren } from "../common/dom.js";
import { serviceEvents } from "../common/events.js";
import { capitaliseText, formatElapsedTime } from "../common/format.js";
import { CursorPaginator } from "../common/pagination.js";
import {
  renderError,
  renderJobLink,
  renderTimestamp,
  renderVersionLink,
} from "../common/widgets.js";

const PAGE_SIZE = 6;

/** Render `reason`, with a link to the job if it starts with "job JOB_ID". */
function renderReason(reason) {
  const [, jobId, suffix] = reason.match(/^job ([0-9a-f]{32})( .*)$/s) ?? [];
  return jobId ? ["Job ", renderJobLink(jobId), suffix] : capitaliseText(reason);
}

/** Render a history entry. `endTime` is undefined for the current activation. */
const renderActivation = (activation, endTime) =>
  createElement(
    "li",
    { "data-key": activation.at },
    createElement(
      "div",
      null,
      createElement("strong", null, renderVersionLink(activation.version)),
      renderTimestamp(activation.at),
      createElement(
        "span",
        { class: "muted" },
        endTime ? `for ${formatElapsedTime(activation.at, endTime)}` : "until now",
      ),
    ),
    createElement("small", { class: "muted" }, renderReason(activation.reason)),
  );

export function createHistoryPanel(signal) {
  const paginator = new CursorPaginator("history", PAGE_SIZE);
  const panel = createElement("div");
  // The oldest timestamp on a page is the end time of the first activation on the next page.
  const oldestTimestampByPage = [];

  const loadHistory = createRestartableTask(
    signal,
    async (taskSignal) => {
      const { history: activations, next: nextCursor } = await requestJson(
        "GET",
        paginator.buildPath(),
        { signal: taskSignal },
      );
      oldestTimestampByPage[paginator.pageIndex] = activations.at(-1)?.at;
      const getEndTime = (index) =>
        index ? activations[index - 1].at : oldestTimestampByPage[paginator.pageIndex - 1];
      patchChildren(
        panel,
        createElement(
          "ol",
          { class: "history" },
          activations.map((activation, index) => renderActivation(activation, getEndTime(index))),
        ),
        paginator.renderControls(nextCursor, loadHistory),
      );
    },
    (error) => patchChildren(panel, renderError(error, loadHistory)),
  );

  serviceEvents.addEventListener("models", loadHistory, { signal });
  loadHistory();
  return panel;
}
