// Wires the page together.

import { call } from "./api.js";
import { drawComparison } from "./comparison.js";
import { showingErrorsIn } from "./dom.js";
import { loadFields } from "./fields.js";
import { humanText } from "./human.js";
import { clearInspector, inspect, refreshInspector } from "./inspector.js";
import { Lane } from "./lane.js";

const STARTING_SETTINGS = {
  A: { typical_p: 0.35 },
  B: { typical_p: 0.35, typical_p_sigma: 0.75 },
};
// A random seed is short enough to type in again.
const RANDOM_SEEDS = 1_000_000;

const byId = (id) => document.getElementById(id);
const human = humanText(redrawComparison);
const lanes = [];
// A copied command uses the last seed, so that it gives the reply on the screen.
let lastSeed;
// This is the `AbortController` of the replies that are being generated.
let running = null;

const shownLanes = () => lanes.filter(({ element }) => !element.hidden);

function redrawComparison() {
  drawComparison([human, ...shownLanes()]);
}

/** Returns the part of a request that the lanes have in common. */
function sharedFields(fallbackSeed) {
  const seed = byId("seed").value ? byId("seed").valueAsNumber : fallbackSeed;
  return {
    prompt: byId("prompt").value,
    max_tokens: byId("max-tokens").valueAsNumber,
    seed,
  };
}

async function generate(event) {
  event.preventDefault();
  if (running) return;
  const shared = sharedFields(Math.floor(Math.random() * RANDOM_SEEDS));
  lastSeed = shared.seed;
  clearInspector();
  setRunning(new AbortController());
  await Promise.all(shownLanes().map((lane) => lane.generate(shared, running.signal)));
  setRunning(null);
}

function setRunning(controller) {
  running = controller;
  // Setting `disabled` would take the focus away from the button.
  byId("generate").ariaDisabled = Boolean(running);
  byId("stop").disabled = !running;
}

function showOrHideSecondLane() {
  const { element } = lanes[1];
  const isHidden = !byId("compare").checked;
  element.hidden = isHidden;
  // An invalid value that is out of sight must not block the form.
  element.disabled = isHidden;
  clearInspector();
  redrawComparison();
}

function handleShortcut(event) {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    const form = event.target.form ?? byId("generation");
    form.requestSubmit();
  }
}

function createLane(name, start, fields) {
  return new Lane({
    name,
    fields,
    start,
    sharedFields: () => sharedFields(lastSeed),
    onSettings: refreshInspector,
    onPick: inspect,
    onReply: redrawComparison,
  });
}

async function setUpPage() {
  const [fields, models] = await Promise.all([loadFields(), call("v1/models")]);
  byId("model").textContent = models.data[0].id;
  for (const [name, start] of Object.entries(STARTING_SETTINGS)) {
    lanes.push(createLane(name, start, fields));
  }
  byId("lanes").append(...lanes.map(({ element }) => element));
  byId("generation").onsubmit = generate;
  byId("stop").onclick = () => running.abort();
  byId("compare").onchange = showOrHideSecondLane;
  document.onkeydown = handleShortcut;
  // The browser may have restored the checkbox from an earlier visit.
  showOrHideSecondLane();
  document.querySelector("main").hidden = false;
}

await showingErrorsIn(byId("page-error"), setUpPage);
