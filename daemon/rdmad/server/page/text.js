// Numbers, times and names, as people read them.

import { fill, html, small } from "./dom.js";

export const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
export const count = (number) => number?.toLocaleString("en-US");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** Control characters, and those that hide or reorder text, are spelt out. */
export const printable = (text) =>
  text?.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (found) => `\\u{${found.codePointAt(0).toString(16)}}`);

export const joined = (...facts) => printable(facts.filter(Boolean).join(" · "));

export function size(bytes) {
  if (bytes == null) return null;
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  let unit = 0;
  for (; bytes >= 1024 && unit < units.length - 1; unit++) bytes /= 1024;
  return `${Number(bytes.toFixed(bytes < 10 ? 2 : bytes < 100 ? 1 : 0))}\u00a0${units[unit]}`;
}

export function duration(ms) {
  const seconds = Math.max(0, Math.round(ms / 1000));
  const [length, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([each]) => seconds >= each) ?? [1, "s"];
  return `${Math.floor(seconds / length)}\u00a0${unit}`;
}

export const dated = (ms) => new Date(ms).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "long" });

const timed = (seconds, text) => fill(html("time", ""), { title: dated(1000 * seconds) }, [text]);
export const ago = (seconds, nowMs) => timed(seconds, `${duration(nowMs - 1000 * seconds)} ago`);

// What the daemon finds as it starts may have begun at any time before.
const STARTING_SECONDS = 30;
export function lasting(seconds, { nowMs, started }) {
  const isFromBefore = started <= seconds && seconds < started + STARTING_SECONDS;
  return timed(seconds, `for ${isFromBefore ? "at least " : ""}${duration(nowMs - 1000 * seconds)}`);
}

/** The daemon puts commands and settings between backticks. */
export const withCode = (text) =>
  printable(text).split(/`([^`]+)`/).map((part, index) => (index % 2 ? html("code", "", part) : part));

export const fix = (text) => text && html("p", "fix", html("b", "", "Fix: "), withCode(text));

export const named = (name, ...facts) => [html("span", "name", printable(name)), small(joined(...facts))];

export const shortJob = (id) => id?.replace(/^(pod:[0-9a-f]{8}|container:[0-9a-f]{12})[0-9a-f-]{24,}$/, "$1");
