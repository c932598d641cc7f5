// Application header: navigation, active version, connection status and sign-out button.

import { apiKeyStore } from "../common/api.js";
import { createElement, patchChildren } from "../common/dom.js";
import { renderBadge, renderButton } from "../common/widgets.js";

export function updateHeader(pages, { pageName, activeVersion, isConnected }, onSignOut) {
  const tabs = [...pages].map(([route, { title }]) =>
    createElement("a", { href: `#/${route}`, "aria-current": route === pageName && "page" }, title),
  );
  const activeVersionLink =
    activeVersion &&
    createElement(
      "a",
      { href: `#/versions/${activeVersion}` },
      renderBadge(`Live: v${activeVersion}`, "success"),
    );
  patchChildren(
    document.querySelector("header"),
    createElement(
      "span",
      { class: "brand" },
      createElement("img", { src: "console/icon.svg", alt: "" }),
      "coteach3d",
    ),
    pageName !== null && createElement("nav", { "aria-label": "Pages" }, tabs),
    createElement(
      "div",
      { class: "actions" },
      createElement(
        "span",
        { role: "status" },
        isConnected
          ? activeVersionLink
          : renderBadge("No connection to the service. Retrying…", "error"),
      ),
      apiKeyStore.apiKey && renderButton("Sign out", onSignOut, "small"),
    ),
  );
}
