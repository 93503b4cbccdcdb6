// Builds DOM nodes. Strings become text nodes, so nothing from a prompt or a model is
// ever read as markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

export function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
}

function fill(node, { style = {}, ...attributes } = {}, children) {
  for (const [name, value] of Object.entries(attributes)) {
    node.setAttribute(name, value);
  }
  // The page's security policy forbids a `style` attribute, but allows `setProperty`.
  for (const [name, value] of Object.entries(style)) {
    node.style.setProperty(name, value);
  }
  node.append(...children);
  return node;
}

export function tableRow(attributes, contents) {
  const cells = contents.map((content) => html("td", {}, content));
  return html("tr", attributes, ...cells);
}

/** Runs `work`, and shows its error in `place`. Being aborted is not an error. */
export async function showingErrorsIn(place, work) {
  place.textContent = "";
  try {
    await work();
  } catch (error) {
    if (error.name !== "AbortError") place.textContent = error.message;
  }
}
