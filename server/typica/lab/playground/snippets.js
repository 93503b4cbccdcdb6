// Settings as text to take away.

import { COMPLETIONS } from "./api.js";
import { storedKey } from "./key.js";

const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** The key is named, never written out: commands get pasted into chats and bug reports. */
export function asCurl(request) {
  return [
    `curl ${shellQuoted(new URL(COMPLETIONS, document.baseURI).href)}`,
    "-H 'Content-Type: application/json'",
    ...(storedKey() ? ['-H "Authorization: Bearer $TYPICA_API_KEY"'] : []),
    `-d ${shellQuoted(JSON.stringify(request))}`,
  ].join(" \\\n  ");
}

export function asPreset(name, settings) {
  const lines = Object.entries(settings).map(([field, value]) => `${field} = ${value}\n`);
  // On a line of its own, even when it is pasted after a comment that no newline ends.
  return `\n[${name}]\n${lines.join("")}`;
}
