// Talks to the server. A failure is an Error whose message can be shown as it is.

import { askForKey, storedKey } from "./key.js";

export const COMPLETIONS = "v1/completions";
const DATA_PREFIX = "data: ";

/**
 * Returns the reply to a POST of the body, or to a GET if there is no body. Paths are
 * relative, so that a proxy may add a prefix.
 */
export async function call(path, body, signal) {
  const response = await send(path, body, signal);
  return response.json().catch(throwConnectionError);
}

/** Yields the choice of each event of a streamed completion. */
export async function* streamCompletion(body, signal) {
  const response = await send(COMPLETIONS, { ...body, stream: true }, signal);
  for await (const data of eventData(response)) {
    if (data === "[DONE]") return;
    const { error, choices } = JSON.parse(data);
    if (error) throw new Error(error.message);
    yield* choices;
  }
  throw new Error("The reply broke off before its end.");
}

/** Returns a successful response. If the server wants a key, it asks for one. */
async function send(path, body, signal) {
  const request = { headers: headers(), signal };
  if (body) {
    request.method = "POST";
    request.body = JSON.stringify(body);
  }
  const response = await fetch(path, request).catch(throwConnectionError);
  if (response.ok) return response;
  if (response.status === 401) {
    const hasNewKey = await askForKey();
    if (hasNewKey) return send(path, body, signal);
  }
  // A proxy's error page is not JSON.
  const refusal = await response.json().catch(() => null);
  const fallback = `The server answered with status ${response.status}.`;
  throw new Error(refusal?.error?.message ?? fallback);
}

function headers() {
  const result = { "Content-Type": "application/json" };
  const key = storedKey();
  if (key) {
    // A header holds bytes, and the server expects those of UTF-8.
    const bytes = new TextEncoder().encode(key);
    result.Authorization = `Bearer ${String.fromCharCode(...bytes)}`;
  }
  return result;
}

/** Yields the data of each server-sent event in a response. */
async function* eventData(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  while (true) {
    const { done, value } = await reader.read().catch(throwConnectionError);
    if (done) return;
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines) {
      if (line.startsWith(DATA_PREFIX)) yield line.slice(DATA_PREFIX.length);
    }
  }
}

function throwConnectionError(error) {
  if (error.name === "AbortError") throw error;
  throw new Error("The server cannot be reached. Is it still running?");
}
