// What all lists have in common: the filter, and showing more.

import { fill, html } from "./dom.js";
import { count } from "./text.js";

export const MAX_ITEMS = 1000;
const limits = new Map();

export const limitOf = (list, first) => Math.min(MAX_ITEMS, first * (limits.get(list) ?? 1));
export const showMore = (list) => limits.set(list, 4 * (limits.get(list) ?? 1));

/** For the lists that the daemon does not search. As there, an exact match comes first. */
export function narrowed(items, search, textsOf) {
  const wanted = search.toLowerCase();
  const texts = (item) => textsOf(item).filter(Boolean).map((text) => text.toLowerCase());
  const isExact = (item) => texts(item).some((text) => text === wanted || text.replace(/^[^:]*:/, "") === wanted);
  const found = items.filter((item) => !wanted || texts(item).some((text) => text.includes(wanted)));
  return found.toSorted((a, b) => isExact(b) - isExact(a));
}

export const firstItems = (list, first, all) => ({ items: all.slice(0, limitOf(list, first)), total: all.length });

export function firstOf(list, { items, total }, which) {
  const button = items.length < MAX_ITEMS && fill(html("button", "", "Show more"), { "data-more": list });
  return total > items.length && html("p", "note", `The ${count(items.length)} ${which} of ${count(total)}. `, button);
}
