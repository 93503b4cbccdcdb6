// Shows the candidates for the picked token, and which of them the sliders keep. The
// server decides what is kept.

import { chart, histogramOutline, verticalBand, verticalLine } from "./chart.js";
import { tint } from "./colour.js";
import { html, showingErrorsIn, tableRow } from "./dom.js";
import { percent, signed, withVisibleWhitespace, tokenCount } from "./format.js";

const root = document.querySelector("#inspector");
const part = (selector) => root.querySelector(selector);
let picked = null;
let isOutdated = false;
let isFetching = false;

/** Shows the candidates at a position of a lane's reply. */
export function inspect(lane, position) {
  picked = { lane, position };
  refreshInspector(lane);
}

export function clearInspector() {
  picked = null;
  part(".details").hidden = true;
  part(".error").textContent = "";
}

/**
 * Fetches the candidates again, if the picked token is in this lane. Only one request
 * runs at a time, so a dragged slider does not flood the server and answers keep order.
 */
export async function refreshInspector(lane) {
  if (picked?.lane !== lane) return;
  isOutdated = true;
  if (isFetching) return;
  isFetching = true;
  root.ariaBusy = true;
  while (isOutdated && picked) {
    isOutdated = false;
    const asked = picked;
    await showingErrorsIn(part(".error"), async () => {
      const answer = await asked.lane.candidatesAt(asked.position);
      if (asked === picked) show(asked, answer);
    });
  }
  isFetching = false;
  root.ariaBusy = false;
}

function show({ lane, position }, answer) {
  const drawn = lane.trace[position];
  root.dataset.series = lane.name;
  part(".drawn code").replaceWith(tokenChip(drawn));
  const probability = percent(Math.exp(-drawn.surprisal));
  part(".drawn span").textContent =
    `token ${position + 1} of ${lane.name} · probability ${probability}\n` +
    `deviation ${signed(drawn.deviation)} · entropy ${answer.entropy.toFixed(2)}`;
  part(".band").replaceChildren(bandChart(answer, drawn));
  const bands = answer.kept_bands.map(
    ([from, to]) => `${signed(from)} to ${signed(to)}`,
  );
  part(".kept-summary").replaceChildren(
    html("strong", {}, `Keeps ${tokenCount(answer.kept)}`),
    ` with ${percent(answer.kept_mass)} of the mass`,
    html("small", {}, `at deviations from ${bands.join(" and ")}`),
  );
  part("tbody").replaceChildren(...candidateRows(answer.candidates, drawn));
  part(".details").hidden = false;
}

function tokenChip({ token, deviation }) {
  const attributes = { class: "tinted", style: tint(deviation) };
  return html("code", attributes, withVisibleWhitespace(token));
}

function bandChart(answer, drawn) {
  const { edges, mass, kept_mass } = answer.histogram;
  const tallest = Math.max(...mass);
  return chart("Probability by deviation, with the kept band", edges, [
    ...answer.kept_bands.map(([from, to]) => verticalBand(from, to, "kept-band")),
    histogramOutline(edges, mass, tallest, { class: "all-mass" }),
    histogramOutline(edges, kept_mass, tallest, { class: "kept-mass" }),
    verticalLine(drawn.deviation, "drawn-mark"),
  ]);
}

function candidateRows(candidates, drawn) {
  return candidates.map((candidate, index) => {
    const { id, rank, probability, deviation, kept } = candidate;
    const cells = [
      rank,
      tokenChip(candidate),
      percent(probability),
      signed(deviation),
      kept ? "✓" : "",
    ];
    const row = tableRow({ "aria-current": id === drawn.id }, cells);
    const skipsRanks = index > 0 && rank > candidates[index - 1].rank + 1;
    row.classList.toggle("kept", kept);
    row.classList.toggle("after-gap", skipsRanks);
    return row;
  });
}
