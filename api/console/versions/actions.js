// Operations on model versions. Each operation that changes state opens a confirmation dialog.

import {
  createIdempotencyHeaders,
  fetchFile,
  getNonEmptyEntries,
  requestJson,
  uploadForm,
} from "../common/api.js";
import { openConfirmDialog } from "../common/dialog.js";
import { createElement } from "../common/dom.js";
import { serviceEvents } from "../common/events.js";
import {
  getFormValues,
  renderCheckbox,
  renderField,
  renderFrameFields,
  renderSelect,
} from "../common/fields.js";
import {
  downloadFile,
  renderBulletList,
  renderChips,
  renderNotice,
  renderUserText,
  showToast,
} from "../common/widgets.js";
import { diffClasses } from "./version-list.js";

export const PROMOTION_CHOICES = [
  ["auto", "If it passes the gate"],
  ["never", "Never: I will decide"],
  ["always", "Always"],
];

const navigateToJob = (job) => location.assign(`#/jobs/${job.id}`);

/**
 * Open a dialog that activates `targetVersion` with a POST to `path`. It sends `activeVersion` as
 * `expected_active`, so the service returns 409 if the active version changed in the meantime.
 */
function openSwitchDialog(targetVersion, { activeVersion, versions }, title, confirmLabel, path) {
  const { addedClasses, removedClasses } = diffClasses(versions.get(activeVersion), targetVersion);
  const { gate } = targetVersion.metrics;
  openConfirmDialog({
    title,
    confirmLabel,
    body: [
      createElement(
        "p",
        null,
        `Detection switches from version ${activeVersion} to version ${targetVersion.version} at once.`,
      ),
      addedClasses.length > 0 &&
        createElement("p", null, "It starts finding ", renderChips(addedClasses, 12)),
      removedClasses.length > 0 &&
        createElement("p", null, "It stops finding ", renderChips(removedClasses, 12)),
      gate?.passed === false &&
        renderNotice(
          "warning",
          "This version failed the gate",
          renderBulletList(gate.reasons.slice(0, 3)),
        ),
      renderField(
        "Reason (optional)",
        createElement("input", { name: "reason", maxlength: 1000, autocomplete: "off" }),
        "It is kept in the history.",
      ),
    ],
    onConfirm: async (form) => {
      const fields = Object.fromEntries(getNonEmptyEntries(getFormValues(form)));
      const json = { ...fields, expected_active: activeVersion };
      const response = await requestJson("POST", path, { json }).catch((error) => {
        if (error.statusCode === 409) {
          error.remedy = "Nothing was changed. Cancel, and check the active version.";
        }
        throw error;
      });
      serviceEvents.dispatchEvent(new Event("models")); // refresh before the server's event arrives
      showToast(`Version ${response.active} is live.`);
    },
  });
}

export function openActivateDialog(version, versionList) {
  const title = `Activate version ${version.version}?`;
  openSwitchDialog(version, versionList, title, "Activate", `models/${version.version}/activate`);
}

export function openRollbackDialog(versionList) {
  const targetVersion = versionList.versions.get(versionList.rollbackVersion);
  const title = `Roll back to version ${targetVersion.version}?`;
  openSwitchDialog(targetVersion, versionList, title, "Roll back", "rollback");
}

export async function exportVersion({ version }) {
  try {
    downloadFile(await fetchFile(`models/${version}/export`, `coteach3d-${version}.safetensors`));
  } catch (error) {
    showToast(`Version ${version} was not exported: ${error.message}. ${error.remedy ?? ""}`);
  }
}

export const openImportDialog = () =>
  openConfirmDialog({
    title: "Import a version",
    confirmLabel: "Import",
    body: [
      createElement("p", null, "The version gets a new number, and is inactive until activated."),
      renderField(
        "Exported file",
        createElement("input", {
          type: "file",
          name: "file",
          accept: ".safetensors",
          required: true,
        }),
      ),
    ],
    onConfirm: async (form, onProgress) => {
      const { version } = await uploadForm("models/import", getFormValues(form), { onProgress });
      showToast(`Imported as version ${version}.`);
      location.assign(`#/versions/${version}`);
    },
  });

export const openDeleteDialog = ({ version }) =>
  openConfirmDialog({
    title: `Delete version ${version}?`,
    confirmLabel: "Delete",
    confirmVariant: "danger",
    body: createElement(
      "p",
      null,
      "The weights are deleted permanently. Export the version first to keep a copy.",
    ),
    onConfirm: async () => {
      await requestJson("DELETE", `models/${version}`);
      showToast(`Version ${version} was deleted.`);
      location.assign("#/versions");
    },
  });

export function openRetireDialog({ version, classes }) {
  const headers = createIdempotencyHeaders();
  openConfirmDialog({
    title: `Retire classes from version ${version}`,
    confirmLabel: "Retire",
    body: [
      createElement(
        "p",
        null,
        `A job makes a new version without them. Version ${version} stays as it is.`,
      ),
      createElement(
        "fieldset",
        { class: "checkbox-group" },
        createElement("legend", null, "Classes"),
        classes.map((className) =>
          renderCheckbox(renderUserText(className), { name: "classes", value: className }),
        ),
      ),
      renderField("Go live", renderSelect("promote", PROMOTION_CHOICES)),
    ],
    onConfirm: async (form) => {
      const json = {
        ...getFormValues(form),
        classes: new FormData(form).getAll("classes"),
        parent: version,
      };
      if (!json.classes.length) throw new Error("select at least one class");
      navigateToJob(await requestJson("POST", "classes/retire", { json, headers }));
    },
  });
}

export function openEvaluateDialog({ version }) {
  const headers = createIdempotencyHeaders();
  openConfirmDialog({
    title: `Evaluate version ${version}`,
    confirmLabel: "Evaluate",
    body: [
      renderField(
        "Labelled dataset (zip)",
        createElement("input", { type: "file", name: "file", accept: ".zip", required: true }),
        "Label every class that you want scored: an unlabelled object counts as a false box.",
      ),
      renderFrameFields(),
    ],
    onConfirm: async (form, onProgress) => {
      const path = `models/${version}/evaluate`;
      navigateToJob(await uploadForm(path, getFormValues(form), { headers, onProgress }));
    },
  });
}
