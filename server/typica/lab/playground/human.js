// Has the server score the human text that the user pastes.

import { call } from "./api.js";
import { showingErrorsIn } from "./dom.js";

/** Wires up the form, and returns the text whose `trace` each submission replaces. */
export function humanText(onScored) {
  const form = document.querySelector("#human");
  const human = { name: "Human", trace: [] };
  let latestRequest = null;
  form.onsubmit = async (event) => {
    event.preventDefault();
    latestRequest?.abort();
    latestRequest = new AbortController();
    const { signal } = latestRequest;
    form.ariaBusy = true;
    await showingErrorsIn(form.querySelector(".error"), async () => {
      const text = form.querySelector("textarea").value;
      const analysis = await call("v1/analyze", { text }, signal);
      human.trace = analysis.tokens;
      onScored();
    });
    if (!signal.aborted) form.ariaBusy = false;
  };
  return human;
}
