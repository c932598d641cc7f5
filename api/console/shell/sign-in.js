// Sign-in form.

import { apiKeyStore } from "../common/api.js";
import { createElement } from "../common/dom.js";
import { renderField } from "../common/fields.js";
import { renderNotice } from "../common/widgets.js";

/** Show the form in `container`. On submit, store the API key and call `onSignIn`. */
export function mountSignInForm(container, wasKeyRejected, onSignIn) {
  const keyInput = createElement("input", {
    type: "password",
    required: true,
    autocomplete: "current-password",
    pattern: "[ -~]+", // printable ASCII, which is valid in an HTTP header
    title: "Letters, digits and punctuation",
  });
  const handleSubmit = (event) => {
    event.preventDefault();
    apiKeyStore.saveKey(keyInput.value.trim());
    onSignIn();
  };
  const rejectionHint = createElement(
    "p",
    null,
    "The key may have been rotated. Ask the service's administrator for a current key.",
  );
  document.title = "Sign in · coteach3d";
  container.replaceChildren(
    createElement(
      "form",
      { class: "card stack sign-in", onsubmit: handleSubmit },
      createElement("h1", null, "Sign in"),
      createElement(
        "p",
        { class: "muted" },
        "An admin key opens every page. A detect key opens Try it.",
      ),
      wasKeyRejected && renderNotice("error", "The service does not know that key.", rejectionHint),
      renderField("API key", keyInput, "It is kept in this tab until you close it or sign out."),
      createElement("button", { class: "button primary" }, "Sign in"),
    ),
  );
  keyInput.focus();
}
