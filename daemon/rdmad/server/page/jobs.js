// Jobs, and what has gone wrong.

import { jobLink } from "./address.js";
import { badge, empty, figure, html, keyed, note, show, small, table, unlessBlank } from "./dom.js";
import { firstOf, narrowed } from "./lists.js";
import { ago, count, fix, joined, named, printable, shortJob, size } from "./text.js";

export function showJobs({ jobs, endedJobs, search }, status) {
  const all = [...jobs.items, ...endedJobs.items.map((job) => ({ ...job, ...job.peak }))];
  const rows = narrowed(all, search, (job) => [job.id, job.name, job.user]);
  const state = (job) => (job.state === "live" ? "live" : ["ended ", ago(job.last_seen, jobs.nowMs)]);
  const figures = [
    figure("Connections", "connections", count),
    figure("QPs", "qps", count),
    figure("MRs", "mrs", count),
    figure("Pinned", "pinned_bytes", size),
    figure("Refusals", "refusals", (refusals) => html("span", "toned warn", count(refusals))),
  ];
  const columns = [
    ["Job", "text", (job) => [jobLink(job.id, named(shortJob(job.id))), small(joined(job.name, job.user))]],
    ["State", "", state],
    ...unlessBlank(figures, rows),
  ];
  const none = empty(search ? "No job matches the filter." : "No job is using RDMA.");
  show(
    "jobs",
    rows.length ? table(columns, rows, (job) => job.id) : none,
    firstOf("jobs", jobs, "largest live jobs"),
    firstOf("endedJobs", endedJobs, "latest ended jobs"),
    note(status.history_error && `Jobs and incidents are not being stored: ${printable(status.history_error)}`),
  );
}

export function incidentEntry(incident, nowMs) {
  const { job, command, user, pid, uid, device, cause, handled } = incident;
  const name = html("span", "name", printable(shortJob(job) ?? command ?? (uid == null ? "this node" : `uid ${uid}`)));
  const heading = html(
    "div",
    "row",
    badge(cause),
    job ? jobLink(job, name) : name,
    html("small", "", joined(job && command, pid && `pid:${pid}`, user, device, !incident.certain && "not certain")),
    html("small", "end", incident.count > 1 && `${count(incident.count)} times, last `, ago(incident.time, nowMs)),
  );
  const outcome = handled ? html("p", "muted", "The program went on.") : fix(incident.fix);
  const body = [html("p", "", printable(incident.detail)), outcome];
  return keyed([incident.first_time, pid, cause], html("article", `entry ${handled ? "plain" : "warn"}`, heading, body));
}

export function showIncidents({ incidents, search }, status) {
  const none = empty(search ? "No incident matches the filter." : "No incident is recorded.");
  const isBlind = status.tracing === "off" && !status.simulated;
  show(
    "incidents",
    incidents.total ? incidents.items.map((each) => incidentEntry(each, incidents.nowMs)) : none,
    firstOf("incidents", incidents, "latest"),
    note(isBlind && `Tracing is off: ${printable(status.tracing_detail)}.`),
    ...status.tracing_gaps.map((gap) => note(`Tracing does not see: ${printable(gap)}.`)),
  );
}
