// UI components shared by all pages.

import { createElement } from "./dom.js";
import { formatTimestamp } from "./format.js";
import { replaceOptionNames } from "./frames.js";

const TOAST_DURATION_MS = 5000;
const OBJECT_URL_LIFETIME_MS = 60_000;

export const renderButton = (text, onClick, variant = "", attributes = {}) =>
  createElement(
    "button",
    {
      type: "button",
      class: `button ${variant}`,
      "data-key": text,
      onclick: onClick,
      ...attributes,
    },
    text,
  );

export const renderLinkButton = (href, text, variant = "") =>
  createElement("a", { href, class: `button ${variant}` }, text);

export const renderVersionLink = (versionNumber) =>
  createElement("a", { href: `#/versions/${versionNumber}` }, `v${versionNumber}`);

export const renderJobLink = (jobId) =>
  createElement("a", { href: `#/jobs/${jobId}`, class: "mono" }, jobId.slice(0, 8));

/** Render a status badge. `variant` is "success", "error", "warning", "info" or "neutral". */
export const renderBadge = (text, variant = "neutral") =>
  createElement("span", { class: `badge ${variant}` }, text);

export const renderTimestamp = (timestamp) =>
  createElement("time", { datetime: timestamp, title: timestamp }, formatTimestamp(timestamp));

/** Render user-supplied `text` in <bdi>, so that bidi controls cannot reorder adjacent text. */
export const renderUserText = (text) => createElement("bdi", { title: text }, text);

/** Render the first `maxCount` of `names` as chips, followed by the count of omitted names. */
export function renderChips(names, maxCount = Infinity) {
  const chips = names
    .slice(0, maxCount)
    .map((name) => createElement("span", { class: "chip" }, renderUserText(name)));
  const overflowLabel =
    names.length > maxCount &&
    createElement("span", { class: "muted" }, `+${names.length - maxCount}`);
  return createElement("span", { class: "chips" }, chips, overflowLabel);
}

export const renderPageHeading = (title, subtitle, ...actions) =>
  createElement(
    "div",
    { class: "heading", "data-key": "heading" },
    createElement(
      "div",
      null,
      createElement("h1", null, title),
      subtitle && createElement("p", { class: "muted" }, subtitle),
    ),
    createElement("div", { class: "actions" }, actions),
  );

export const renderCard = (title, ...children) =>
  createElement(
    "section",
    { class: "card", "data-key": title, "aria-label": title },
    createElement("h2", null, title),
    children,
  );

export const renderEmptyState = (title, hint, ...actions) =>
  createElement(
    "div",
    { class: "empty-state", "data-key": "empty-state" },
    createElement("h2", null, title),
    createElement("p", { class: "muted" }, hint),
    createElement("div", { class: "actions" }, actions),
  );

/** Render a message box. `variant` is as in `renderBadge`; "error" adds the ARIA role "alert". */
export const renderNotice = (variant, title, ...children) =>
  createElement(
    "div",
    { class: `notice ${variant}`, "data-key": variant, role: variant === "error" && "alert" },
    createElement("strong", null, title),
    children,
  );

export const renderBulletList = (lines) =>
  createElement(
    "ul",
    null,
    lines.map((line) => createElement("li", null, line)),
  );

export const renderWarnings = (warnings) =>
  warnings.length > 0 && renderNotice("warning", "Warnings", renderBulletList(warnings));

/** Render an Error or ApiError, with a retry button if `onRetry` is provided. */
export function renderError({ code, file, message, remedy }, onRetry) {
  const cause = replaceOptionNames(message, code);
  const title = file
    ? [renderUserText(file), `: ${cause}.`]
    : createElement("span", { class: "capitalised" }, `${cause}.`);
  return renderNotice(
    "error",
    title,
    remedy && createElement("p", null, replaceOptionNames(remedy, code)),
    onRetry && renderButton("Try again", onRetry),
  );
}

/** Render a progress bar at `fraction`, 0 to 1; indeterminate if `fraction` is false or omitted. */
export const renderLoading = (text, fraction) =>
  createElement(
    "div",
    { class: "loading", role: "status", "data-key": "loading" },
    createElement("progress", { value: fraction, "aria-label": text }),
    text,
  );

/** Render [name, value] `entries` as a description list, omitting falsy values other than 0. */
export const renderProperties = (entries) =>
  createElement(
    "dl",
    { class: "properties" },
    entries
      .filter(([, value]) => value || value === 0)
      .map(([name, value]) =>
        createElement(
          "div",
          null,
          createElement("dt", null, name),
          createElement("dd", null, value),
        ),
      ),
  );

/** Render `rows` as a table. Each element of `columns` is [title, renderCell(row), className]. */
export function renderTable(columns, rows, getRowKey) {
  const headerCells = columns.map(([title, , className]) =>
    createElement("th", { scope: "col", class: className }, title),
  );
  const renderRow = (row) =>
    createElement(
      "tr",
      { "data-key": getRowKey(row) },
      columns.map(([, renderCell, className]) =>
        createElement("td", { class: className }, renderCell(row)),
      ),
    );
  return createElement(
    "div",
    { class: "table-container", "data-key": "table" },
    createElement(
      "table",
      null,
      createElement("thead", null, createElement("tr", null, headerCells)),
      createElement("tbody", null, rows.map(renderRow)),
    ),
  );
}

export function showToast(text) {
  const toast = createElement("div", null, text);
  document.querySelector(".toasts").replaceChildren(toast);
  setTimeout(() => toast.remove(), TOAST_DURATION_MS);
}

export function downloadFile(file) {
  const href = URL.createObjectURL(file);
  createElement("a", { href, download: file.name }).click();
  setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MS);
}
