// Formats numbers and tokens for people to read.

const WHITESPACE_MARKS = { " ": "·", "\n": "↵", "\r": "␍", "\t": "⇥" };

export function signed(value, digits = 2) {
  const magnitude = Math.abs(value).toFixed(digits);
  if (value < 0) return `−${magnitude}`;
  if (value > 0) return `+${magnitude}`;
  return magnitude;
}

export function percent(share) {
  if (share < 1e-5) return "<0.001%";
  const number = (share * 100).toLocaleString("en", { maximumSignificantDigits: 2 });
  return `${number}%`;
}

export function tokenCount(count) {
  const noun = count === 1 ? "token" : "tokens";
  return `${count.toLocaleString("en")} ${noun}`;
}

export function withVisibleWhitespace(token) {
  return token.replace(/[ \n\r\t]/g, (space) => WHITESPACE_MARKS[space]);
}
