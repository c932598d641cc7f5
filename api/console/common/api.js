// HTTP client. Paths are relative, so that the console works under a reverse proxy's path prefix.

const API_KEY_STORAGE_KEY = "coteach3d-key";

/** Stores the API key in sessionStorage. Receives an "unauthorized" event on each HTTP 401. */
class ApiKeyStore extends EventTarget {
  get apiKey() {
    return sessionStorage.getItem(API_KEY_STORAGE_KEY);
  }
  saveKey(apiKey) {
    sessionStorage.setItem(API_KEY_STORAGE_KEY, apiKey);
  }
  clearKey() {
    sessionStorage.removeItem(API_KEY_STORAGE_KEY);
  }
}
export const apiKeyStore = new ApiKeyStore();

/** A failed request, built from a problem+json body. `statusCode` is 0 if no response arrived. */
export class ApiError extends Error {
  constructor({ status: statusCode = 0, type, file, cause, remedy }) {
    super(cause);
    Object.assign(this, { statusCode, code: type?.split(":").at(-1), file, remedy });
  }
}

export const createNetworkError = () =>
  new ApiError({
    cause: "the service cannot be reached",
    remedy: "Check that the service is running, then retry.",
  });

/** Return the ApiError for an error response. Dispatch "unauthorized" if `statusCode` is 401. */
function handleErrorResponse(statusCode, contentType, body) {
  if (statusCode === 401) apiKeyStore.dispatchEvent(new Event("unauthorized"));
  if (contentType?.includes("problem+json")) return new ApiError(JSON.parse(body));
  const remedy = "Check the reverse proxy and its upload size limit.";
  const cause = `the response status is HTTP ${statusCode}`;
  return new ApiError({ status: statusCode, cause, remedy });
}

const getAuthHeaders = () =>
  apiKeyStore.apiKey ? { Authorization: `Bearer ${apiKeyStore.apiKey}` } : {};

/** Send an authenticated request and return the Response. Throw ApiError unless it is 2xx. */
export async function sendRequest(method, path, { json, signal, headers } = {}) {
  const response = await fetch(path, {
    method,
    signal,
    cache: "no-store",
    body: json && JSON.stringify(json),
    headers: {
      ...getAuthHeaders(),
      ...headers,
      ...(json && { "Content-Type": "application/json" }),
    },
  }).catch(() => Promise.reject(createNetworkError()));
  if (response.ok) return response;
  const contentType = response.headers.get("content-type");
  throw handleErrorResponse(response.status, contentType, await response.text());
}

/** Call `sendRequest` and return the parsed JSON body, or null for HTTP 204. */
export async function requestJson(method, path, options) {
  const response = await sendRequest(method, path, options);
  return response.status === 204 ? null : response.json();
}

export async function fetchFile(path, fileName, signal) {
  const response = await sendRequest("GET", path, { signal });
  return new File([await response.blob()], fileName);
}

/** Return the [name, value] entries of `fields`, omitting null, undefined and "" values. */
export const getNonEmptyEntries = (fields) =>
  Object.entries(fields).filter(([, value]) => value != null && value !== "");

/**
 * POST `fields` as multipart form data and return the parsed JSON body. `onProgress` receives the
 * uploaded fraction, 0 to 1. Uses XMLHttpRequest because fetch does not report upload progress.
 */
export function uploadForm(path, fields, { signal, headers, onProgress } = {}) {
  return new Promise((resolve, reject) => {
    const formData = new FormData();
    for (const [name, value] of getNonEmptyEntries(fields)) formData.append(name, value);
    const xhr = new XMLHttpRequest();
    xhr.open("POST", path);
    for (const [name, value] of Object.entries({ ...getAuthHeaders(), ...headers })) {
      xhr.setRequestHeader(name, value);
    }
    xhr.upload.onprogress = ({ loaded, total }) => onProgress?.(loaded / total);
    xhr.onerror = xhr.onabort = () => reject(createNetworkError());
    xhr.onload = () =>
      xhr.status < 300
        ? resolve(JSON.parse(xhr.response))
        : reject(
            handleErrorResponse(xhr.status, xhr.getResponseHeader("content-type"), xhr.response),
          );
    signal?.addEventListener("abort", () => xhr.abort());
    xhr.send(formData);
    if (signal?.aborted) xhr.abort();
  });
}

/** Return a random Idempotency-Key header. A retry with the same header returns the same job. */
export const createIdempotencyHeaders = () => ({
  "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-"),
});

/**
 * Return a function that aborts its previous call, then calls `runTask(taskSignal, ...args)`.
 * `parentSignal` aborts every call. `onError` receives the errors of calls that were not aborted.
 */
export function createRestartableTask(parentSignal, runTask, onError) {
  let controller = new AbortController();
  return async (...args) => {
    controller.abort();
    controller = new AbortController();
    const taskSignal = AbortSignal.any([parentSignal, controller.signal]);
    try {
      await runTask(taskSignal, ...args);
    } catch (error) {
      if (!taskSignal.aborted) onError(error);
    }
  };
}
