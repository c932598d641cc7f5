// Server-sent events client. Uses fetch because EventSource cannot send an Authorization header.

import { createNetworkError, sendRequest } from "./api.js";

const RECONNECT_DELAY_MS = 1500;

/** Event bus for "job" and "models" from GET /events. Every connection sends a "models" event. */
export const serviceEvents = new EventTarget();

/** Yield [eventName, parsed data] for each event in the body of `response`. */
async function* parseEventStream(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const messages = (buffer + chunk.value).split("\n\n");
    buffer = messages.pop();
    for (const message of messages) {
      const [, eventName, data] = message.match(/^event: (\w+)\ndata: (.*)$/s) ?? [];
      if (eventName) yield [eventName, JSON.parse(data)];
    }
  }
}

const waitUntilVisible = () =>
  document.hidden &&
  new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));

/**
 * Call `onEvent(eventName, data)` for each event from `path`, reconnecting until `signal` aborts.
 * `onConnectionChange` receives null on connection and an ApiError on failure.
 * A hidden tab closes its stream, because browsers allow six HTTP/1.1 connections per origin.
 */
export async function subscribeToEvents(path, signal, onEvent, onConnectionChange) {
  while (!signal.aborted) {
    const streamController = new AbortController();
    const streamSignal = AbortSignal.any([signal, streamController.signal]);
    document.addEventListener("visibilitychange", () => streamController.abort(), {
      signal: streamSignal,
    });
    try {
      const response = await sendRequest("GET", path, { signal: streamSignal });
      onConnectionChange(null);
      for await (const [eventName, data] of parseEventStream(response)) {
        onEvent(eventName, data);
        if (document.hidden) streamController.abort();
      }
    } catch (error) {
      if (!streamSignal.aborted) {
        onConnectionChange(error.statusCode ? error : createNetworkError());
      }
    }
    if (!streamSignal.aborted) {
      await new Promise((resolve) => setTimeout(resolve, RECONNECT_DELAY_MS));
    }
    streamController.abort();
    await waitUntilVisible();
  }
}
