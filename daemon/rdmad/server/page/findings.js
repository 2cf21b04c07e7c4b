// The verdict on the node, and the findings behind it.

import { badge, byId, html, keyed, show } from "./dom.js";
import { firstItems, firstOf, narrowed } from "./lists.js";
import { fix, lasting, plural, printable } from "./text.js";

const FIRST_FINDINGS = 10;

/** A job's own failure is no fault of the node's. */
export const toneOfFinding = ({ severity, scope }) => (severity === "failure" && scope === "node" ? "bad" : "warn");

export const headline = ({ verdict }) => (verdict === "fit" ? "Fit for jobs" : "Unfit for jobs");

function summary(ofNode, ofJobs) {
  const failures = ofNode.items.filter((each) => each.severity === "failure").length;
  const warnings = ofNode.total - failures;
  const parts = [
    failures && plural(failures, "failure"),
    warnings && plural(warnings, "warning"),
    ofJobs.total && `${plural(ofJobs.total, "finding")} about jobs`,
  ];
  return parts.filter(Boolean).join(", ") || "No findings about the node";
}

function entry(finding, status) {
  const { id, severity, scope, subject, evidence, since } = finding;
  const heading = html(
    "div",
    "row",
    badge(scope === "job" ? `job ${severity}` : severity),
    html("span", "name", printable(subject)),
    html("code", "muted", id),
    // Those about jobs are looked for only when somebody asks, so their age is not known.
    html("small", "end", scope === "node" && lasting(since, status)),
  );
  const body = [html("p", "", printable(evidence)), fix(finding.fix)];
  return keyed([id, subject], html("article", `entry ${toneOfFinding(finding)}`, heading, body));
}

function leftOut(checks) {
  const lines = checks.map(({ check, why }) => html("p", "", html("code", "", check), `: ${printable(why)}`));
  return html("details", "note", html("summary", "", `${plural(checks.length, "check")} left out`), lines);
}

/** Gives how many match. Those about jobs are folded, since they come and go by the dozen. */
export function showFindings(ofNode, ofJobs, status, search) {
  byId("health").className = `card lead ${ofNode.verdict !== "fit" ? "bad" : ofNode.total ? "warn" : "good"}`;
  show("verdict", html("h2", "", headline(ofNode)), html("p", "", summary(ofNode, ofJobs)));
  const [node, jobs] = Object.entries({ findings: ofNode, jobFindings: ofJobs }).map(([list, { items }]) => {
    const found = firstItems(list, FIRST_FINDINGS, narrowed(items, search, (each) => [each.subject, each.id, each.evidence]));
    return { total: found.total, parts: [found.items.map((each) => entry(each, status)), firstOf(list, found, "worst")] };
  });
  const checks = [...new Map([...ofJobs.left_out, ...ofNode.left_out].map((each) => [each.check, each])).values()];
  const title = html("summary", "", `${plural(jobs.total, "finding")} about jobs`);
  show(
    "findings",
    node.parts,
    keyed("jobs", html("details", "folded", title, jobs.parts)),
    checks.length > 0 && leftOut(checks),
  );
  return node.total + jobs.total;
}
