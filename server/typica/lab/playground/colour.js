// Shows deviation as blue or orange, which stay distinct under every common kind of
// colour blindness.

const FULL_AT_NATS = 3;

/** Returns the style that colours a `.tinted` element for this deviation. */
export const tint = (deviation) => ({
  "--hue": deviation < 0 ? "var(--likely)" : "var(--rare)",
  "--strength": Math.min(1, Math.abs(deviation) / FULL_AT_NATS),
});
