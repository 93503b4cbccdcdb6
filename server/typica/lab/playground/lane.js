// A lane is one of the settings under comparison: its sliders, and the reply they give.

import { call, streamCompletion } from "./api.js";
import { copyOnClick } from "./clipboard.js";
import { showingErrorsIn } from "./dom.js";
import { tokenCount } from "./format.js";
import { Reply } from "./reply.js";
import { Settings } from "./settings.js";
import { asCurl, asPreset } from "./snippets.js";

const ENDINGS = { length: "reached the limit", stop: "ended by the model" };

/** Holds one setting's sliders and reply, and sends that setting's requests. */
export class Lane {
  #settings;
  #reply;
  #onReply;
  #promptIds = [];

  /** `sharedFields()` gives the part of a request that the lanes have in common. */
  constructor({ name, fields, start, sharedFields, onSettings, onPick, onReply }) {
    const template = document.querySelector("#lane");
    const root = template.content.firstElementChild.cloneNode(true);
    this.name = name;
    this.element = root;
    root.dataset.series = name;
    const title = `Setting ${name}`;
    root.ariaLabel = title;
    root.querySelector("h2").textContent = title;
    this.#settings = new Settings(root, fields, start, () => onSettings(this));
    const pick = (position) => onPick(this, position);
    this.#reply = new Reply(root.querySelector(".reply"), pick);
    this.#onReply = onReply;

    const curl = () => asCurl(this.#request(sharedFields()));
    const presetName = `playground-${name.toLowerCase()}`;
    const preset = () => asPreset(presetName, this.#settings.values);
    copyOnClick(root.querySelector(".copy-curl"), curl);
    copyOnClick(root.querySelector(".copy-preset"), preset);
  }

  get trace() {
    return this.#reply.trace;
  }

  /** Streams a new reply in place of the last one. */
  async generate(shared, signal) {
    const request = this.#request(shared);
    const outcome = this.element.querySelector(".outcome");
    let ending = "stopped";
    this.#reply.clear();
    this.#onReply();
    outcome.textContent = "Generating…";
    await showingErrorsIn(this.element.querySelector(".error"), async () => {
      this.#promptIds = await tokenizePrompt(request, signal);
      const choices = streamCompletion({ ...request, trace: true }, signal);
      for await (const { text, trace, finish_reason } of choices) {
        for (const entry of trace) this.#reply.add(entry, text);
        if (finish_reason) ending = ENDINGS[finish_reason];
        this.#onReply();
      }
    });
    const length = tokenCount(this.trace.length);
    outcome.textContent = `${length} · ${ending} · seed ${request.seed}`;
  }

  /** Asks what the sliders, as they now stand, would keep at a place in the reply. */
  candidatesAt(position) {
    const replyIds = this.trace.slice(0, position).map(({ id }) => id);
    const prompt = [...this.#promptIds, ...replyIds];
    // The prompt is already split into tokens, so there is nothing for dropout to do.
    return call("v1/candidates", { ...this.#settings.values, prompt, bpe_dropout: 0 });
  }

  #request(shared) {
    return { ...shared, ...this.#settings.values, add_bos_token: true };
  }
}

/** Returns the ids of a request's prompt. Its seed makes dropout split it the same. */
async function tokenizePrompt({ prompt, seed, bpe_dropout }, signal) {
  const body = { prompt, seed, bpe_dropout, add_special_tokens: true };
  const { tokens } = await call("tokenize", body, signal);
  return tokens;
}
