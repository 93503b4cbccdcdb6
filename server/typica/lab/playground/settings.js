// Shows a lane's sliders, and a hint under them that explains the one in use.

import { idleFields } from "./fields.js";
import { Slider } from "./slider.js";

/** Holds the sliders of one lane. `start` has the values that do not begin as off. */
export class Settings {
  #sliders;
  #hint;

  constructor(root, fields, start, onChange) {
    const change = () => {
      this.#updateHint();
      onChange();
    };
    this.#sliders = fields.map((field) => {
      const value = start[field.name] ?? field.offValue;
      return new Slider(field, value, change);
    });
    this.#hint = root.querySelector(".hint");
    const panel = root.querySelector(".sliders");
    panel.append(...this.#sliders.map(({ element }) => element));
    for (const event of ["focusin", "focusout", "pointerover", "pointerleave"]) {
      panel.addEventListener(event, () => this.#updateHint());
    }
    this.#updateHint();
  }

  /**
   * Returns the value of every field, even of those that are off. If τ were left out,
   * the server would choose one to go with σ, λ or δ.
   */
  get values() {
    const entries = this.#sliders.map(({ field, value }) => [field.name, value]);
    return Object.fromEntries(entries);
  }

  /** Dims the sliders that can have no effect, and explains the one in use. */
  #updateHint() {
    const idle = idleFields(this.values);
    for (const { element, field } of this.#sliders) {
      element.classList.toggle("idle", idle.names.includes(field.name));
    }
    const field = this.#fieldMatching(":hover") ?? this.#fieldMatching(":focus-within");
    if (field && !idle.names.includes(field.name)) {
      this.#hint.textContent = field.description;
    } else {
      this.#hint.textContent = idle.reason || "Point at a slider to read what it does.";
    }
  }

  #fieldMatching(selector) {
    return this.#sliders.find(({ element }) => element.matches(selector))?.field;
  }
}
