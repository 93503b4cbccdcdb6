// Shows the controls for one sampling field.

import { html } from "./dom.js";

/**
 * Edits one field with a slider over its useful span, a box for any value that the
 * server takes, and a button that turns the field off.
 */
export class Slider {
  #range;
  #box;
  #offButton;

  constructor(field, value, onChange) {
    const { label, span, limits, offValue } = field;
    this.field = field;
    this.#range = createInput(field, span, { type: "range", step: 0.01 });
    this.#box = createInput(field, limits, {
      type: "number",
      step: "any",
      required: "",
    });
    this.#offButton = createOffButton(label);
    const parts = [html("span", {}, label), this.#range, this.#box, this.#offButton];
    this.element = html("div", { class: "slider" }, ...parts);

    const change = (newValue, source) => {
      this.#setValue(newValue, source);
      onChange();
    };
    this.element.oninput = ({ target }) => {
      if (target.validity.valid) change(target.valueAsNumber, target);
    };
    this.#offButton.onclick = () => change(offValue);
    this.#setValue(value);
  }

  /** Stores a value and shows it. `source` is the input that it came from, if any. */
  #setValue(value, source) {
    const { span, offValue } = this.field;
    this.value = value;
    for (const input of [this.#range, this.#box]) {
      // Rewriting the source would undo a half-typed "0.0".
      if (input !== source) input.value = value;
    }
    this.#offButton.disabled = value === offValue;
    const fillFrom = percentAlong(span, Math.min(value, offValue));
    const fillTo = percentAlong(span, Math.max(value, offValue));
    this.#range.style.setProperty("--from", fillFrom);
    this.#range.style.setProperty("--to", fillTo);
  }
}

function createInput({ label, description }, [min, max], { type, ...attributes }) {
  const aria = { "aria-label": label, "aria-description": description };
  return html("input", { type, min, max, ...aria, ...attributes });
}

function createOffButton(label) {
  const attributes = {
    type: "button",
    tabindex: -1,
    "aria-label": `Turn ${label} off`,
  };
  return html("button", attributes, "off");
}

function percentAlong([low, high], value) {
  return `${((value - low) / (high - low)) * 100}%`;
}
