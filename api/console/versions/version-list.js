// Fetching and comparing model versions.

import { requestJson } from "../common/api.js";

/**
 * Fetch every page of GET /models. In the result, `activeVersion` and `rollbackVersion` are version
 * numbers, and `versions` is a Map from version number to version, newest first.
 */
export async function fetchVersionList(signal) {
  const fetchedVersions = [];
  let page;
  do {
    const cursorQuery = page ? `&after=${encodeURIComponent(page.next)}` : "";
    page = await requestJson("GET", `models?limit=1000${cursorQuery}`, { signal });
    fetchedVersions.push(...page.versions);
  } while (page.next != null);
  const versions = new Map(fetchedVersions.reverse().map((version) => [version.version, version]));
  return { activeVersion: page.active, rollbackVersion: page.rollback_to, versions };
}

export const diffClasses = (oldVersion, newVersion) => ({
  addedClasses: newVersion.classes.filter((name) => !oldVersion.classes.includes(name)),
  removedClasses: oldVersion.classes.filter((name) => !newVersion.classes.includes(name)),
});
