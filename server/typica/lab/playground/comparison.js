// Lays the histograms of several texts' deviations over each other.

import { chart, histogramOutline } from "./chart.js";
import { html, tableRow } from "./dom.js";
import { signed } from "./format.js";

const LOW = -6;
const HIGH = 10;
const BIN_WIDTH = 0.5;
const BINS = (HIGH - LOW) / BIN_WIDTH;
const EDGES = Array.from({ length: BINS + 1 }, (_, index) => LOW + index * BIN_WIDTH);
const root = document.querySelector("#comparison");

/**
 * Draws a histogram and a row of statistics for each text, with the first at the back.
 * A text has a `name` and a `trace`: the scores of its tokens, which may be empty.
 */
export function drawComparison(texts) {
  const series = texts.map(({ name, trace }) => {
    const deviations = trace.map(({ deviation }) => deviation);
    return { name, deviations, shares: sharesByBin(deviations) };
  });
  const tallest = Math.max(...series.flatMap(({ shares }) => shares));
  const outlines = [];
  for (const { name, deviations, shares } of series) {
    if (deviations.length === 0) continue;
    const attributes = { class: "series", "data-series": name };
    outlines.push(histogramOutline(EDGES, shares, tallest, attributes));
  }
  const histograms = chart("Share of tokens by deviation", EDGES, outlines);
  root.querySelector(".histograms").replaceChildren(histograms);
  root.querySelector("tbody").replaceChildren(...series.map(statisticsRow));
}

/** Returns each bin's share of the tokens. The outer bins take what lies beyond. */
function sharesByBin(deviations) {
  const shares = new Array(BINS).fill(0);
  for (const deviation of deviations) {
    const unclamped = Math.floor((deviation - LOW) / BIN_WIDTH);
    const bin = Math.max(0, Math.min(BINS - 1, unclamped));
    shares[bin] += 1 / deviations.length;
  }
  return shares;
}

function statisticsRow({ name, deviations }) {
  const swatch = html("span", { class: "swatch" }, name);
  return tableRow({ "data-series": name }, [swatch, ...statisticsCells(deviations)]);
}

function statisticsCells(deviations) {
  if (deviations.length === 0) return ["–", "–", "–"];
  const mean = meanOf(deviations);
  const variance = meanOf(deviations.map((deviation) => (deviation - mean) ** 2));
  return [deviations.length, signed(mean), Math.sqrt(variance).toFixed(2)];
}

function meanOf(values) {
  const total = values.reduce((sum, value) => sum + value, 0);
  return total / values.length;
}
