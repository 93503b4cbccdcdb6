// Writes settings as text to copy: a curl command, or a preset in TOML.

import { COMPLETIONS } from "./api.js";
import { storedKey } from "./key.js";

const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function asCurl(request) {
  const url = new URL(COMPLETIONS, document.baseURI).href;
  const lines = [`curl ${shellQuoted(url)}`, "-H 'Content-Type: application/json'"];
  if (storedKey()) {
    // The key is never written out, since commands get pasted into chats and reports.
    lines.push('-H "Authorization: Bearer $TYPICA_API_KEY"');
  }
  lines.push(`-d ${shellQuoted(JSON.stringify(request))}`);
  return lines.join(" \\\n  ");
}

export function asPreset(name, settings) {
  const lines = Object.entries(settings).map(
    ([field, value]) => `${field} = ${value}\n`,
  );
  // The first newline is for a file that ends in a comment with no newline after it.
  return `\n[${name}]\n${lines.join("")}`;
}
