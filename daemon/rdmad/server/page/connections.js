// Connections that have less than they asked for, and the latest moves to TCP.

import { badge, byId, empty, html, keyed, note, show } from "./dom.js";
import { firstOf, narrowed } from "./lists.js";
import { ago, count, fix, joined, lasting, plural, printable, shortJob, withCode } from "./text.js";

const KINDS = {
  interrupted: ["interrupted", "bad"],
  tcp: ["on TCP", "warn"],
  shrunken: ["shrunken", "plain"],
  elastic: ["elastic", "plain"],
};

function entry(key, label, tone, about, when) {
  const { holder, command, user, job, device, reason } = about;
  const heading = html(
    "div",
    "row",
    badge(label),
    html("span", "name", printable(command || holder)),
    html("small", "", joined(command && holder, user, shortJob(job), device)),
    html("small", "end", when),
  );
  const summary = html("summary", "", joined("Detail", reason));
  const detail = html("details", "muted", summary, html("p", "", printable(about.detail)));
  const body = [html("p", "", withCode(about.meaning)), fix(about.fix), detail];
  return keyed(key, html("article", `entry ${tone}`, heading, body));
}

export function showShortfalls({ shortfalls, search }, status) {
  const entries = shortfalls.items.map((each) => {
    const [word, tone] = KINDS[each.kind];
    const key = [each.holder, each.kind, each.reason, each.device];
    return entry(key, `${count(each.connections)} ${word}`, tone, each, lasting(each.since, status));
  });
  const none = search ? "No degraded connection matches the filter." : "None is interrupted, on TCP or shrunken.";
  show("shortfalls", entries.length ? entries : empty(none), firstOf("shortfalls", shortfalls, "worst"));
}

/** The status has all that the daemon remembers, so these need no search of their own. */
export function showFallbacks({ recent_fallbacks: recent, fallbacks, nowMs }, search) {
  const texts = ({ holder, command, user, job, reason, device }) => [holder, command, user, job, reason, device];
  const alike = new Map();
  for (const each of narrowed(recent, search, texts)) {
    const key = JSON.stringify([each.holder, each.reason, each.device]);
    alike.set(key, [...(alike.get(key) ?? []), each]);
  }
  const entries = [...alike].map(([key, all]) =>
    entry(key, plural(all.length, "fallback"), "plain", all[0], ago(all[0].time, nowMs)),
  );
  const totals = Object.entries(fallbacks).filter(([, times]) => times).sort((a, b) => b[1] - a[1]);
  byId("fallbacks").parentNode.hidden = !totals.length;
  show(
    "fallbacks",
    entries,
    recent.length > 0 && !entries.length && empty("No recent fallback matches the filter."),
    note(`Since rdmad started: ${totals.map(([reason, times]) => `${reason} ${count(times)}`).join(", ")}`),
  );
  return entries.length;
}
