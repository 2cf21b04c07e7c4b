// What the page shows is in its address, so that a link can be sent: #job=ID, or #filter=TEXT&section=NAME.

import { fill, html } from "./dom.js";

export const asked = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export function linkTo(parts) {
  const given = new URLSearchParams(Object.entries(parts).filter(([, value]) => value));
  return `#${given.toString().replaceAll("%3A", ":")}`;
}

export const jobLink = (id, ...children) => fill(html("a", "", children), { href: linkTo({ job: id }) });
