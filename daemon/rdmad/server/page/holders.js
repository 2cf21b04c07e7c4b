// Holders, live and exited, in the order that the daemon gives.

import { byId, empty, figure, html, note, show, small, table, unlessBlank } from "./dom.js";
import { firstOf } from "./lists.js";
import { share, toneOf } from "./plots.js";
import { ago, count, named, shortJob, size } from "./text.js";

function name(holder) {
  const origin = holder.kind === "http" ? "over HTTP" : holder.command && holder.name;
  const job = shortJob(holder.job) ?? holder.unit;
  return named(holder.command || holder.name, origin, holder.user, job, !holder.managed && "unmanaged");
}

function pinned({ pinned_bytes: used, memlock_limit_bytes: limit, memlock_exempt: exempt }) {
  if (!used) return null;
  if (limit == null || exempt) return size(used);
  const tone = toneOf(share(used, limit));
  return [html("span", tone === "good" ? "" : `toned ${tone}`, size(used)), small(`of ${size(limit)}`)];
}

// The kernel knows nothing of simulated devices, so a column is left out where it would be blank.
const FIGURES = [
  ["Pinned", "number", pinned],
  figure("Granted", "granted_bytes", size),
  figure("Connections", "connections", count),
  figure("QPs", "qps", count),
  figure("CQs", "cqs", count),
  figure("MRs", "mrs", count),
  figure("In MRs", "mr_bytes", size),
];
const BOOKED = [
  figure("Queues", "queue_bytes", size),
  figure("Pool blocks", "used_bytes", size),
  figure("Own buffers", "registered_bytes", size),
];

function listing(rows, moreColumns) {
  const columns = [["Holder", "text", name], ...unlessBlank([...FIGURES, ...moreColumns], rows)];
  return table(columns, rows, (row) => [row.name, row.exited_at]);
}

export function showHolders({ holders, exited, search }) {
  const nobody = empty(search ? "No holder matches the filter." : "Nobody holds anything.");
  const hasUnmanaged = holders.items.some((holder) => !holder.managed);
  show(
    "holders",
    holders.total ? listing(holders.items, BOOKED) : nobody,
    firstOf("holders", holders, "largest"),
    note(hasUnmanaged && "Counts are lower bounds: the kernel does not list every object."),
  );

  const peaks = exited.items.map((holder) => ({ ...holder, ...holder.peak, granted_bytes: holder.peak.locked_bytes }));
  const when = ["Exited", "number", (holder) => ago(holder.exited_at, exited.nowMs)];
  byId("exited").parentNode.hidden = !exited.total;
  show("exited", listing(peaks, [when]), firstOf("exited", exited, "latest"));
}
