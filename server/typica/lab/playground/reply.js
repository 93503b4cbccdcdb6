// Shows a reply as coloured tokens, which can be picked by mouse or with the keyboard.

import { tint } from "./colour.js";
import { html } from "./dom.js";
import { signed, withVisibleWhitespace } from "./format.js";

// A reply that is scrolled this near to its end follows the new tokens.
const FOLLOW_WITHIN_PIXELS = 8;

/** Displays the tokens of one reply, and reports the position of the one picked. */
export class Reply {
  /** The server's scores for each token. */
  trace = [];
  #root;

  constructor(root, onPick) {
    this.#root = root;
    root.addEventListener("focusin", ({ target }) => {
      // Browsers let a box that scrolls take the focus itself.
      if (target === root) return;
      this.#select(target);
      onPick([...root.children].indexOf(target));
    });
    root.addEventListener("keydown", (event) => {
      if (event.target === root || !(event.key in MOVES)) return;
      event.preventDefault();
      const destination = MOVES[event.key](event.target);
      destination?.focus();
    });
  }

  clear() {
    this.trace = [];
    this.#root.replaceChildren();
  }

  /** Adds a token. Its `text` is empty for a special token or part of a character. */
  add(entry, text) {
    const root = this.#root;
    const pixelsBelow = root.scrollHeight - root.scrollTop - root.clientHeight;
    const isAtEnd = pixelsBelow < FOLLOW_WITHIN_PIXELS;
    const attributes = {
      class: text.startsWith("\n") ? "token tinted newline" : "token tinted",
      role: "option",
      tabindex: this.trace.length === 0 ? 0 : -1,
      title: `${withVisibleWhitespace(entry.token)}  ${signed(entry.deviation)}`,
      style: tint(entry.deviation),
    };
    this.trace.push(entry);
    root.append(html("span", attributes, text));
    if (isAtEnd) root.scrollTop = root.scrollHeight;
  }

  #select(token) {
    // The whole reply is one stop for the Tab key.
    this.#root.querySelector("[tabindex='0']").tabIndex = -1;
    token.tabIndex = 0;
    // The token that was selected before may be in either lane.
    document.querySelector(".token[aria-selected]")?.removeAttribute("aria-selected");
    token.ariaSelected = true;
  }
}

const MOVES = {
  ArrowLeft: (token) => token.previousSibling,
  ArrowRight: (token) => token.nextSibling,
  ArrowUp: (token) => onNeighbouringLine(token, -1),
  ArrowDown: (token) => onNeighbouringLine(token, +1),
  Home: (token) => token.parentNode.firstChild,
  End: (token) => token.parentNode.lastChild,
};

/** Returns the nearest token on the line above (-1) or below (+1), if there is one. */
function onNeighbouringLine(token, direction) {
  const origin = lastBoxOf(token);
  const candidates = [];
  for (const node of token.parentNode.children) {
    const { x, y } = lastBoxOf(node);
    const linesAway = Math.round(((y - origin.y) * direction) / origin.height);
    const pixelsAside = Math.abs(x - origin.x);
    if (linesAway > 0) candidates.push({ node, linesAway, pixelsAside });
  }
  candidates.sort((a, b) => a.linesAway - b.linesAway || a.pixelsAside - b.pixelsAside);
  return candidates[0]?.node;
}

/** Returns the last visible box of a token, which has several if it spans lines. */
function lastBoxOf(token) {
  const boxes = [...token.getClientRects()];
  return boxes.findLast(({ width }) => width > 0) ?? token.getBoundingClientRect();
}
