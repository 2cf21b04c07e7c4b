// The page of one job.

import { badge, empty, html, show, svg, table } from "./dom.js";
import { incidentEntry } from "./jobs.js";
import { count, dated, duration, fix, joined, printable } from "./text.js";

const TONES = { failed: "bad", suspect: "warn", nothing_seen: "plain" };
const MAX_LANES = 12;

const exitText = ({ command, pid, signal, status }) =>
  `${command} (pid ${pid}) ${signal ? `was killed by ${signal}` : `exited with status ${status}`}`;

/** Each has a label, a tone, and its first and last times. */
function lanesOf(story) {
  const { jobs, peers, incidents, first_exit: exit } = story;
  const span = (rows, first, last) => [Math.min(...rows.map((each) => each[first])), Math.max(...rows.map((each) => each[last]))];
  const [begin, end] = span(jobs, "first_seen", "last_seen");
  const troubles = incidents.map((each) => [each.cause, each.handled ? "plain" : "bad", each.first_time, each.time]);
  const connecting = peers.length && span(peers, "first_time", "time").map((time) => Math.max(time, story.started));
  return [
    ["used RDMA", "good", Math.max(begin, story.started), end],
    connecting && ["connected its QPs", "good", ...connecting],
    ...troubles.slice(0, MAX_LANES),
    exit && [exitText(exit), "warn", exit.time, exit.time],
  ].filter(Boolean);
}

function picture(story) {
  const lanes = lanesOf(story).toSorted((a, b) => a[2] - b[2]);
  const [begin, end] = [lanes[0][2], Math.max(...lanes.map((lane) => lane[3]))];
  const place = (time) => `${(100 * (time - begin)) / (end - begin || 1)}%`;
  const rows = lanes.map(([label, tone, first, last]) => [
    html("span", "", printable(label), html("small", "", ` at ${duration(1000 * (first - begin))}`)),
    svg(
      "svg",
      { class: tone, role: "img", "aria-label": `From ${dated(1000 * first)} to ${dated(1000 * last)}` },
      svg("line", { class: "track", x1: 0, x2: "100%", y1: "50%", y2: "50%" }),
      svg("line", { class: "mark", x1: place(first), x2: place(last), y1: "50%", y2: "50%" }),
    ),
  ]);
  const ends = html("div", "row", html("small", "", dated(1000 * begin)), html("small", "end", `${duration(1000 * (end - begin))} later`));
  return html("div", "timeline", rows, html("span", ""), ends);
}

const PEER_COLUMNS = [
  ["Peer", "text name", (peer) => printable(peer.peer ?? "others")],
  ["Port", "", (peer) => printable(`${peer.device}/${peer.port}`)],
  ["From", "", (peer) => joined(peer.address, peer.gid_index != null && `GID ${peer.gid_index}`, peer.gid_type) || null],
  ["MTU", "number", (peer) => peer.mtu],
  ["Timeout", "number", (peer) => peer.timeout],
  ["Retries", "number", (peer) => peer.retry_cnt],
  ["QPs", "number", (peer) => count(peer.qps)],
];

const section = (title, ...children) => html("section", "", html("h2", "", title), html("div", "card", children));

export function showStory({ id, story }) {
  if (story.error) return show("story", html("div", "card", empty(printable(`${id}: ${story.error}`))));
  const { verdict, jobs, peers, incidents, nowMs } = story;
  const about = jobs.map((job) => html("p", "muted", joined(job.id, job.name, job.user, job.state)));
  const heading = html("div", "verdict", html("h2", "", printable(story.summary)), badge(verdict));
  const again = story.started_again && html("p", "", `It was started again on ${dated(1000 * story.started_again)}.`);
  const lead = html("div", "entry", html("p", "", printable(story.detail)), fix(story.fix), again, about);
  show(
    "story",
    html("section", `card lead ${TONES[verdict]}`, heading, lead),
    section("Timeline", picture(story), incidents.map((each) => incidentEntry(each, nowMs))),
    section("Peers", peers.length ? table(PEER_COLUMNS, peers, (peer) => [peer.job, peer.first_time, peer.peer]) : empty("None was seen.")),
    section("Unseen", story.unseen.map((line) => html("p", "note", printable(line)))),
  );
}
