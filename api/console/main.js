// Entry point: authentication and hash routing.

import { ApiError, apiKeyStore, requestJson } from "./common/api.js";
import { createElement } from "./common/dom.js";
import { serviceEvents, subscribeToEvents } from "./common/events.js";
import { renderButton, renderEmptyState, renderError, renderLinkButton } from "./common/widgets.js";
import { mountDetectionPage } from "./detection/page.js";
import { mountJobDetailPage } from "./jobs/detail.js";
import { mountJobListPage } from "./jobs/list.js";
import { updateHeader } from "./shell/header.js";
import { mountSignInForm } from "./shell/sign-in.js";
import { mountTrainingPage } from "./training/page.js";
import { mountVersionsPage } from "./versions/page.js";

const mountJobsPage = (context) =>
  context.resourceId ? mountJobDetailPage(context) : mountJobListPage(context);

const PAGES_BY_ROUTE = new Map([
  ["jobs", { title: "Jobs", mountPage: mountJobsPage }],
  ["versions", { title: "Versions", mountPage: mountVersionsPage }],
  ["try", { title: "Try it", mountPage: mountDetectionPage }],
  ["teach", { title: "Teach", mountPage: mountTrainingPage }],
]);

const mainElement = document.querySelector("main");
const appState = { isAdmin: false, pageName: null, activeVersion: null, isConnected: true };
let sessionController = new AbortController();
let pageController = new AbortController();

function updateAppState(changes) {
  updateHeader(PAGES_BY_ROUTE, Object.assign(appState, changes), signOut);
}

/** Unmount the current page and mount the page in `location.hash`: #/PAGE/RESOURCE_ID?QUERY. */
function mountCurrentRoute() {
  const { isAdmin } = appState;
  const [path, queryString] = location.hash.replace(/^#\/?/, "").split("?");
  const [pageName, resourceId] = (path || (isAdmin ? "jobs" : "try")).split("/");
  const page = PAGES_BY_ROUTE.get(pageName);
  pageController.abort();
  pageController = new AbortController();
  const root = createElement("div", { class: "page" });
  mainElement.replaceChildren(root);
  document.title = `${page?.title ?? "No such page"} · coteach3d`;
  updateAppState({ pageName });
  if (!page) {
    const homeLink = renderLinkButton("#/", "Go to the start");
    root.append(renderEmptyState("There is no such page", "Check the address.", homeLink));
  } else if (!isAdmin && pageName !== "try") {
    const actions = [
      renderButton("Use another key", signOut, "primary"),
      renderLinkButton("#/try", "Try a scan"),
    ];
    root.append(
      renderEmptyState("This page needs an admin key", "Yours can only detect.", actions),
    );
  } else {
    const signal = AbortSignal.any([pageController.signal, sessionController.signal]);
    page.mountPage({ root, resourceId, query: new URLSearchParams(queryString), signal, isAdmin });
  }
}

function signOut() {
  apiKeyStore.clearKey();
  location.reload(); // also discards the scan file that the detection page caches
}

/** Return true if an admin route accepts the request, and false if the API key is detect-only. */
async function hasAdminAccess() {
  try {
    return Boolean(await requestJson("GET", "jobs?limit=1"));
  } catch (error) {
    if (error.statusCode === 403 && apiKeyStore.apiKey) return false;
    throw error;
  }
}

/** Authenticate, subscribe to events and mount a page, or the sign-in form on HTTP 401. */
async function startSession() {
  sessionController.abort();
  sessionController = new AbortController();
  const { signal } = sessionController;
  updateAppState({ pageName: null, activeVersion: null, isConnected: true });
  try {
    appState.isAdmin = await hasAdminAccess();
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    const wasKeyRejected = Boolean(apiKeyStore.apiKey);
    if (error.statusCode === 401) apiKeyStore.clearKey();
    updateAppState({});
    return error.statusCode === 401
      ? mountSignInForm(mainElement, wasKeyRejected, startSession)
      : mainElement.replaceChildren(
          createElement("div", { class: "page" }, renderError(error, startSession)),
        );
  }
  apiKeyStore.addEventListener("unauthorized", startSession, { signal });
  addEventListener("hashchange", handleHashChange, { signal });
  if (appState.isAdmin) {
    subscribeToEvents("events", signal, dispatchServiceEvent, (error) =>
      updateAppState({ isConnected: !error }),
    );
  }
  mountCurrentRoute();
}

function handleHashChange() {
  mountCurrentRoute();
  mainElement.focus({ preventScroll: true });
  scrollTo(0, 0);
}

function dispatchServiceEvent(eventName, detail) {
  if (eventName === "models") updateAppState({ activeVersion: detail.active });
  serviceEvents.dispatchEvent(new CustomEvent(eventName, { detail }));
}

startSession();
