// Modal confirmation dialog.

import { apiKeyStore } from "./api.js";
import { createElement, patchChildren } from "./dom.js";
import { renderButton, renderError, renderLoading, showToast } from "./widgets.js";

/**
 * Open a modal form that calls `onConfirm(form, onProgress)` on submit. If `onConfirm` throws, the
 * dialog stays open and shows the error. The initial focus is on the first field in `body` or on
 * the cancel button, never on the confirm button.
 */
export function openConfirmDialog({
  title,
  body,
  confirmLabel,
  confirmVariant = "primary",
  cancelLabel = "Cancel",
  onConfirm,
}) {
  const statusContainer = createElement("div");
  const confirmButton = createElement(
    "button",
    { class: `button ${confirmVariant}` },
    confirmLabel,
  );
  const closeDialog = () => dialog.close();
  const showProgress = (fraction) =>
    patchChildren(statusContainer, renderLoading("Sending", fraction < 1 && fraction));
  const handleSubmit = async (event) => {
    event.preventDefault();
    if (confirmButton.ariaDisabled) return;
    confirmButton.ariaDisabled = "true";
    patchChildren(statusContainer, renderLoading("Working"));
    try {
      await onConfirm(event.target, showProgress);
      closeDialog();
    } catch (error) {
      patchChildren(statusContainer, renderError(error));
      if (!dialog.open) showToast(`${confirmLabel} failed: ${error.message}.`);
      confirmButton.ariaDisabled = null;
    }
  };
  const dialog = createElement(
    "dialog",
    { "aria-label": title, onclose: () => dialog.remove() },
    createElement(
      "form",
      { class: "stack", onsubmit: handleSubmit },
      createElement("h2", null, title),
      body,
      statusContainer,
      createElement(
        "div",
        { class: "actions end" },
        renderButton(cancelLabel, closeDialog),
        confirmButton,
      ),
    ),
  );
  addEventListener("hashchange", closeDialog, { once: true });
  apiKeyStore.addEventListener("unauthorized", closeDialog, { once: true });
  document.body.append(dialog);
  dialog.showModal();
}
