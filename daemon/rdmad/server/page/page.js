// Joins the daemon's answers to the sections of the page.

import { showQuotas, showTotals, totalSamples } from "./budgets.js";
import { showFallbacks, showShortfalls } from "./connections.js";
import { deviceSamples, showDevices } from "./devices.js";
import { byId, show } from "./dom.js";
import { Feed } from "./feed.js";
import { headline, showFindings } from "./findings.js";
import { showHolders } from "./holders.js";
import { showJobs, showRefusals } from "./jobs.js";
import { madSamples, showMads } from "./mads.js";
import { record } from "./plots.js";
import { dated, duration, printable } from "./text.js";

const MAX_ITEMS = 1000;
const MAX_FINDINGS = 200;
const MAX_ROWS = 25;
const MAX_JOB_ROWS = 10;
const MAX_PAST_ROWS = 5;
const TYPING_MS = 200;

// A browser on another host may not ask for what names a user.
function ifAllowed(answer) {
  return answer.catch((error) => {
    if (error.status !== 403) throw error;
    return { items: [], total: 0, nowMs: Date.now() };
  });
}

const WHOSE = {
  own: "Only your own jobs are shown, since you are not in the group of the daemon's socket.",
  node: "Jobs and holders are not shown to other hosts. Open this page through ssh -L, or set http.public.",
};

const node = new Feed({
  ask: (get) => ({
    status: get("status"),
    findings: get("findings", { scope: "node", limit: MAX_FINDINGS }),
    devices: get("devices", { limit: MAX_ITEMS }),
    mads: ifAllowed(get("mad/subscriptions", { limit: MAX_ITEMS })),
  }),
  onChange: showNode,
  patienceMs: 5000,
});

// Holders and jobs wait for a device that hangs, and the verdict must not wait with them.
const lists = new Feed({
  ask(get) {
    const search = byId("filter").value.trim();
    const first = (limit, path, state) => ifAllowed(get(path, { order: "rank", limit, search, state }));
    return {
      search,
      jobs: first(MAX_JOB_ROWS, "jobs"),
      endedJobs: first(MAX_PAST_ROWS, "jobs", "ended"),
      refusals: first(MAX_PAST_ROWS, "refusals"),
      shortfalls: first(MAX_ROWS, "shortfalls"),
      holders: first(MAX_ROWS, "holders"),
      exited: first(MAX_PAST_ROWS, "holders", "exited"),
    };
  },
  onChange: showLists,
  patienceMs: 15_000,
  maxPauseMs: 10_000,
});

// Asking for these makes the daemon run its costlier checks, over every holder.
const ofJobs = new Feed({
  ask: (get) => ({ findings: get("findings", { scope: "job", limit: MAX_FINDINGS }) }),
  onChange: showLists,
  patienceMs: 15_000,
  minPauseMs: 20_000,
});

const feeds = [node, lists, ofJobs];

function showFreshness() {
  const failed = feeds.find((feed) => feed.failure);
  const isReady = node.latest?.status.ready;
  const [pulse, tone] = failed ? ["no answer", "bad"] : isReady ? ["live", "good"] : ["starting", "warn"];
  show("pulse", pulse);
  byId("pulse").className = `state ${tone}`;
  byId("notice").hidden = !failed;
  document.body.classList.toggle("stale", Boolean(node.failure));
  if (!failed) return;
  const { failure, fetchedAtMs } = failed;
  const what = failed === node ? "" : " for jobs, holders and connections";
  const age = fetchedAtMs && ` What you see is from ${dated(fetchedAtMs)}, ${duration(Date.now() - fetchedAtMs)} ago.`;
  show("notice", `rdmad is not answering${what}: ${failure}.${age ?? ""} This page keeps trying.`);
  if (failed === node) document.title = "No answer · rdmad";
}

function showNode() {
  if (!node.failure) {
    const { status, findings, devices, mads } = node.latest;
    record(node.fetchedAtMs, [...totalSamples(status), ...deviceSamples(devices), ...madSamples(mads)]);
    const hostname = printable(status.hostname);
    document.title = `${headline(findings)} · ${hostname}${status.simulated ? " (simulated)" : ""} · rdmad`;
    show("hostname", hostname);
    show("version", `rdmad ${status.version}`);
    byId("simulated").hidden = !status.simulated;
    byId("monitor-only").hidden = !status.monitor_only;
    byId("whose").hidden = !WHOSE[status.shown];
    show("whose", WHOSE[status.shown] ?? "");
    for (const id of ["jobs", "refusals", "shortfalls", "holders", "exited", "quotas", "mads", "fallbacks"]) {
      byId(id).parentElement.classList.toggle("withheld", status.shown === "node");
    }
    showTotals(status);
    showDevices(node.latest);
    showQuotas(status.quotas);
    showMads(mads);
    document.querySelector("main").hidden = false;
  }
  showLists();
}

function showLists() {
  showFreshness();
  if (!node.latest) return;
  const { status, findings } = node.latest;
  showFindings(findings, ofJobs.latest?.findings);
  if (!lists.latest) return;
  showJobs(lists.latest, status);
  showRefusals(lists.latest, status);
  showShortfalls(lists.latest);
  showHolders(lists.latest);
  showFallbacks(status, lists.latest.search);
}

let typing = null;
byId("filter").addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => lists.refresh(), TYPING_MS);
});
for (const feed of feeds) feed.refresh();
