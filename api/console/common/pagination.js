// Pagination of lists that are sorted newest first.

import { getNonEmptyEntries } from "./api.js";
import { createElement } from "./dom.js";
import { renderButton } from "./widgets.js";

/** Render the Newer and Older buttons. `onPageChange` receives the requested page index. */
export const renderPagination = (resourceName, pageIndex, hasNextPage, onPageChange) =>
  (pageIndex > 0 || hasNextPage) &&
  createElement(
    "nav",
    { class: "pagination", "aria-label": `Pages of ${resourceName}` },
    createElement("span", { class: "muted" }, `Page ${pageIndex + 1}`),
    // Use aria-disabled: a button with `disabled` would lose keyboard focus on the last page.
    renderButton("Newer", () => pageIndex > 0 && onPageChange(pageIndex - 1), "small", {
      "aria-disabled": String(!pageIndex),
    }),
    renderButton("Older", () => hasNextPage && onPageChange(pageIndex + 1), "small", {
      "aria-disabled": String(!hasNextPage),
    }),
  );

/** Tracks the current page of the list route `resourceName`, and each visited page's cursor. */
export class CursorPaginator {
  #cursors = [null];
  pageIndex = 0;

  constructor(resourceName, pageSize) {
    Object.assign(this, { resourceName, pageSize });
  }

  /** Return the request path of the current page, with `filters` as query parameters. */
  buildPath(filters = {}) {
    const query = getNonEmptyEntries({
      limit: this.pageSize,
      after: this.#cursors[this.pageIndex],
      ...filters,
    });
    return `${this.resourceName}?${new URLSearchParams(query)}`;
  }

  /** Render the page buttons. `nextCursor` is null on the last page. */
  renderControls(nextCursor, onPageChange) {
    const { pageIndex } = this;
    return renderPagination(this.resourceName, pageIndex, nextCursor != null, (requestedIndex) => {
      this.#cursors[pageIndex + 1] = nextCursor;
      this.pageIndex = requestedIndex;
      onPageChange();
    });
  }
}
