// Jobs, and the calls that the kernel has refused.

import { badge, empty, figure, html, keyed, note, show, table, unlessBlank } from "./dom.js";
import { ago, count, firstOf, fix, joined, named, printable, shortJob, size } from "./text.js";

export function showJobs({ jobs, endedJobs, search }, status) {
  const rows = [...jobs.items, ...endedJobs.items.map((job) => ({ ...job, ...job.peak }))];
  const state = (job) => (job.state === "live" ? "live" : ["ended ", ago(job.last_seen, jobs.nowMs)]);
  const figures = [
    figure("Connections", "connections", count),
    figure("QPs", "qps", count),
    figure("MRs", "mrs", count),
    figure("Pinned", "pinned_bytes", size),
    figure("Refusals", "refusals", (refusals) => html("span", "toned warn", count(refusals))),
  ];
  const columns = [
    ["Job", "text", (job) => named(shortJob(job.id), job.name, job.user)],
    ["State", "", state],
    ...unlessBlank(figures, rows),
  ];
  const none = empty(search ? "No job matches the filter." : "No job is using RDMA.");
  show(
    "jobs",
    rows.length ? table(columns, rows, (job) => job.id) : none,
    firstOf(jobs, "largest live jobs"),
    firstOf(endedJobs, "latest ended jobs"),
    note(status.history_error && `Jobs and refusals are not being stored: ${printable(status.history_error)}`),
  );
}

function entry(refused, nowMs) {
  const { job, command, user, pid, uid, device, cause, handled } = refused;
  const heading = html(
    "div",
    "row",
    badge(cause),
    html("span", "name", printable(shortJob(job) ?? command ?? `uid ${uid}`)),
    html("small", "", joined(job && command, pid && `pid:${pid}`, user, device)),
    html("small", "end", refused.count > 1 && `${count(refused.count)} times, last `, ago(refused.time, nowMs)),
  );
  const outcome = handled ? html("p", "muted", "The program went on without it, with rdmad's help.") : fix(refused.fix);
  const body = [html("p", "", printable(refused.detail)), outcome];
  return keyed([refused.first_time, pid, cause], html("article", `entry ${handled ? "plain" : "warn"}`, heading, body));
}

export function showRefusals({ refusals, search }, status) {
  const none = empty(search ? "No refusal matches the filter." : "No refusal is recorded.");
  const isBlind = status.tracing === "off" && !status.simulated;
  show(
    "refusals",
    refusals.total ? refusals.items.map((each) => entry(each, refusals.nowMs)) : none,
    firstOf(refusals, "latest"),
    note(isBlind && `Tracing is off: ${printable(status.tracing_detail)}.`),
    ...status.tracing_gaps.map((gap) => note(`Tracing does not see: ${printable(gap)}.`)),
  );
}
