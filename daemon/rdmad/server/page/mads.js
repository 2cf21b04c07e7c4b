// The queues of those who subscribe to MADs.

import { empty, figure, html, show, small, table } from "./dom.js";
import { firstItems, firstOf, narrowed } from "./lists.js";
import { meter, plot, share } from "./plots.js";
import { count, printable, size } from "./text.js";

const FIRST_QUEUES = 25;

export const madSamples = (mads) => mads.items.map((queue) => [`mad ${queue.id}`, queue.queued]);

function depth({ queued, max_messages: most, queued_bytes: bytes, max_bytes: room }) {
  const fraction = Math.max(share(bytes, room), most ? share(queued, most) : 0);
  return [most ? `${count(queued)} of ${count(most)}` : `${count(queued)} (${size(bytes)})`, meter(fraction)];
}

const COLUMNS = [
  ["Holder", "text name", (queue) => printable(queue.holder)],
  ["Port", "", (queue) => [`${printable(queue.device)}/${queue.port}`, queue.state !== "active" && small("removed")]],
  ["Class", "", (queue) => html("code", "", `0x${queue.mgmt_class.toString(16).padStart(2, "0")}`)],
  ["Queued", "", depth],
  ["Trend", "", (queue) => plot(`mad ${queue.id}`, count)],
  figure("Peak", "high_water", count),
  figure("Dropped", "dropped", (dropped) => html("span", "toned bad", count(dropped))),
  figure("Timeouts", "timeouts", count),
  ["Noisiest", "number", ({ noisiest: [source] }) => source && (source.gid ?? `LID ${source.lid}`)],
];

export function showMads(mads, search) {
  const ranked = mads.items.toSorted((a, b) => b.dropped - a.dropped);
  const found = firstItems("mads", FIRST_QUEUES, narrowed(ranked, search, (queue) => [queue.holder, queue.device]));
  const none = empty(search ? "No queue matches the filter." : "Nobody subscribes to MADs.");
  show("mads", found.total ? table(COLUMNS, found.items, (queue) => queue.id) : none, firstOf("mads", found, "with most drops"));
  return found.total;
}
