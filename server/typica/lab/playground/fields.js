// Lists the sampling fields that have sliders. The server declares each field, and the
// page adds a label and the span of values that are useful.

import { call } from "./api.js";

const SLIDERS = {
  typical_p: { label: "τ mass", span: [0, 1] },
  typical_p_sigma: { label: "σ reach", span: [0, 2] },
  typical_p_lambda: { label: "λ skew", span: [0.5, 3] },
  typical_p_delta: { label: "δ shift", span: [-1, 2] },
  temperature: { label: "Temperature", span: [0, 2] },
  bpe_dropout: { label: "BPE-dropout", span: [0, 0.6] },
};

const TYPICAL_EXTENSIONS = ["typical_p_sigma", "typical_p_lambda", "typical_p_delta"];

/** Returns each slider's field, with its description and limits from the server. */
export async function loadFields() {
  const openapi = await call("openapi.json");
  const properties = openapi.components.schemas.CompletionBody.properties;
  return Object.entries(SLIDERS).map(([name, { label, span }]) => {
    const declared = properties[name];
    const minimum = declared.minimum ?? declared.exclusiveMinimum;
    return {
      name,
      label,
      span,
      description: declared.description,
      offValue: declared.default,
      limits: [minimum, declared.maximum],
    };
  });
}

/** Returns the fields that can have no effect under these settings, and the reason. */
export function idleFields({ typical_p, temperature }) {
  if (temperature === 0) {
    return {
      names: ["typical_p", ...TYPICAL_EXTENSIONS],
      reason: "Temperature 0 takes the likeliest token, so τ, σ, λ and δ do nothing.",
    };
  }
  if (typical_p === 1) {
    return {
      names: TYPICAL_EXTENSIONS,
      reason: "τ = 1 keeps every token, so σ, λ and δ do nothing.",
    };
  }
  return { names: [], reason: "" };
}
