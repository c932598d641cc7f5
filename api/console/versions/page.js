// Versions page: lineage graph, activation history and the selected version's details.

import { createRestartableTask } from "../common/api.js";
import { createElement, patchChildren } from "../common/dom.js";
import { serviceEvents } from "../common/events.js";
import { renderPagination } from "../common/pagination.js";
import {
  renderButton,
  renderCard,
  renderEmptyState,
  renderError,
  renderLinkButton,
  renderLoading,
  renderPageHeading,
} from "../common/widgets.js";
import { openImportDialog, openRollbackDialog } from "./actions.js";
import { renderVersionDetail } from "./detail.js";
import { createHistoryPanel } from "./history.js";
import { renderLineage } from "./lineage.js";
import { fetchVersionList } from "./version-list.js";

const PAGE_SIZE = 10;

export function mountVersionsPage({ root, resourceId, signal }) {
  const headingContainer = createElement("div");
  const lineageContainer = createElement("div");
  const detailContainer = createElement("div");
  let versionList;
  let selectedVersion = resourceId ? Number(resourceId) : null; // null selects the active version
  let pageIndex = null;

  /** Select `versionNumber` without remounting, which preserves keyboard focus and `pageIndex`. */
  function selectVersion(versionNumber, event) {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    history.pushState(null, "", `#/versions/${versionNumber}`);
    selectedVersion = versionNumber;
    updatePage();
  }

  function handlePageChange(requestedIndex) {
    pageIndex = requestedIndex;
    updatePage();
  }

  function updatePage() {
    const { versions, activeVersion, rollbackVersion } = versionList;
    const versionNumber = selectedVersion ?? activeVersion;
    pageIndex ??= Math.floor(Math.max(0, [...versions.keys()].indexOf(versionNumber)) / PAGE_SIZE);
    pageIndex = Math.min(pageIndex, Math.ceil(versions.size / PAGE_SIZE) - 1);
    const hasNextPage = versions.size > (pageIndex + 1) * PAGE_SIZE;
    patchChildren(
      headingContainer,
      renderPageHeading(
        "Versions",
        `Version ${activeVersion} is live, and serves detection requests that name no version.`,
        renderButton("Import", openImportDialog),
        rollbackVersion
          ? renderButton(
              `Roll back to v${rollbackVersion}`,
              () => openRollbackDialog(versionList),
              "",
              { "data-key": "rollback" },
            )
          : renderButton("Nothing to roll back to", null, "", {
              "data-key": "rollback",
              "aria-disabled": "true",
            }),
      ),
    );
    patchChildren(
      lineageContainer,
      renderLineage(versionList, pageIndex * PAGE_SIZE, PAGE_SIZE, versionNumber, selectVersion),
      renderPagination("versions", pageIndex, hasNextPage, handlePageChange),
    );
    patchChildren(
      detailContainer,
      versions.has(versionNumber)
        ? renderVersionDetail(versions.get(versionNumber), versionList)
        : createElement(
            "div",
            { class: "card" },
            renderEmptyState(
              "There is no such version",
              "It may have been deleted.",
              renderLinkButton(`#/versions/${activeVersion}`, "Open the live version"),
            ),
          ),
    );
  }

  const loadVersions = createRestartableTask(
    signal,
    async (taskSignal) => {
      versionList = await fetchVersionList(taskSignal);
      updatePage();
    },
    (error) => patchChildren(detailContainer, renderError(error, loadVersions)),
  );

  patchChildren(headingContainer, renderPageHeading("Versions"));
  patchChildren(detailContainer, renderLoading("Loading versions"));
  root.append(
    headingContainer,
    createElement(
      "div",
      { class: "list-detail" },
      createElement(
        "div",
        { class: "stack" },
        renderCard("Lineage", lineageContainer),
        renderCard("What was live when", createHistoryPanel(signal)),
      ),
      detailContainer,
    ),
  );
  serviceEvents.addEventListener("models", loadVersions, { signal });
  loadVersions();
}
