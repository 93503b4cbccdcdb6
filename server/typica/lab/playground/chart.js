// Draws charts over deviation. Shapes are in the units of the data: x is in nats, and y
// runs from 0 at the top to 1 at the bottom.

import { html, svg } from "./dom.js";
import { signed } from "./format.js";

const NATS_PER_TICK = 2;
const HEADROOM = 1.08;

/** Returns a chart of the shapes, with an axis from the first edge to the last. */
export function chart(label, edges, shapes) {
  const low = edges[0];
  const width = edges.at(-1) - low;
  const frame = { viewBox: `${low} 0 ${width} 1`, preserveAspectRatio: "none" };
  const plot = svg("svg", frame, verticalLine(0, "zero"), ...shapes);
  const ticks = edges.slice(1, -1).filter((edge) => edge % NATS_PER_TICK === 0);
  const tickLabels = ticks.map((tick) => {
    const left = `${((tick - low) / width) * 100}%`;
    return html("span", { style: { left } }, signed(tick, 0));
  });
  const axis = html("div", { class: "ticks" }, ...tickLabels);
  return html("div", { class: "chart", role: "img", "aria-label": label }, plot, axis);
}

/** Returns a histogram's outline. A bin of `tallest` nearly fills the chart. */
export function histogramOutline(edges, heights, tallest, attributes) {
  const steps = heights.map((height, bin) => {
    const top = 1 - height / (tallest * HEADROOM);
    return `V${top}H${edges[bin + 1]}`;
  });
  return svg("path", { d: `M${edges[0]} 1${steps.join("")}V1`, ...attributes });
}

export function verticalBand(from, to, className) {
  // The band of a single token has no width. A path still shows, but a `rect` does not.
  return svg("path", { class: className, d: `M${from} -1V2H${to}V-1Z` });
}

export function verticalLine(x, className) {
  return svg("line", { class: className, x1: x, x2: x, y1: 0, y2: 1 });
}
