// Names, commands and details are other people's text: they reach the page only as text nodes, never as markup.

const POLL_MS = 2000;
const PATIENCE_MS = 5000;
const MAX_SAMPLES = 150;
const MIN_PLOT_MS = 20_000;
// A plot's line breaks where the daemon was away, or the tab was hidden, for longer than this.
const GAP_MS = POLL_MS + PATIENCE_MS;
const MAX_ROWS = 25;
const MAX_PAST_ROWS = 8;
const MAX_ITEMS = 1000;
// From this share of a budget on, large requests shrink.
const TIGHT = 0.75;
const FULL = 0.95;

const byId = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);

// Elements

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

const html = (tag, classes, ...children) => fill(document.createElement(tag), { class: classes }, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const small = (text) => text && html("small", "", text);
const badge = (text, tone = "") => html("span", `badge ${tone}`, text);
const empty = (text) => html("p", "empty", text);
const note = (text) => html("p", "note", text);

/** Changes only what differs, so that a poll does not undo a selection or a scroll. */
function patch(parent, wanted) {
  wanted.forEach((fresh, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (old.nodeType === Node.TEXT_NODE) {
      if (old.data !== fresh.data) old.data = fresh.data;
    } else if (!old.isEqualNode(fresh)) {
      for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
      patch(old, [...fresh.childNodes]);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const show = (id, ...nodes) => patch(byId(id), nodes.flat().filter(Boolean));

/** A column is [label, class, cell of a row]. A cell of null is shown as a dash. */
function table(columns, rows) {
  const cell = (row, [label, classes, content]) => {
    const value = content(row);
    const node = value == null ? html("td", `${classes} blank muted`, "–") : html("td", classes, value);
    node.dataset.label = label;
    return node;
  };
  const head = html("tr", "", columns.map(([label, classes]) => html("th", classes === "number" ? classes : "", label)));
  const body = rows.map((row) => html("tr", "", columns.map((column) => cell(row, column))));
  return html("table", "", html("thead", "", head), html("tbody", "", body));
}

// Text

const count = (number) => number?.toLocaleString("en-US");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const clock = (ms) => new Date(ms).toLocaleTimeString("en-GB");

/** Control characters, and those that hide or reorder text, are spelt out. */
const printable = (text) =>
  text?.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (found) => `\\u{${found.codePointAt(0).toString(16)}}`);

function size(bytes) {
  if (bytes == null) return null;
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  let unit = 0;
  for (; bytes >= 1024 && unit < units.length - 1; unit++) bytes /= 1024;
  return `${Number(bytes.toFixed(bytes < 10 ? 2 : bytes < 100 ? 1 : 0))} ${units[unit]}`;
}

function ago(ms) {
  const seconds = Math.max(0, Math.round(ms / 1000));
  const [length, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([each]) => seconds >= each) ?? [1, "s"];
  return `${Math.floor(seconds / length)} ${unit} ago`;
}

// Plots

let series = new Map();

/** Adds one sample to each series. A series whose device or queue has gone is forgotten. */
function record(time, { status, devices, mads }) {
  const values = [
    ["rdma", status.rdma_connections],
    ["tcp", status.tcp_connections],
    ["queue_memory", status.queue_memory.used_bytes],
    ["pool", status.pool.used_bytes],
    ...devices.items.map((device) => [`device ${device.id}`, device.qps]),
    ...mads.items.map((queue) => [`mad ${queue.id}`, queue.queued]),
  ];
  series = new Map(
    values.map(([key, value]) => [key, [...(series.get(key) ?? []), { time, value }].slice(-MAX_SAMPLES)]),
  );
}

function plot(key, format) {
  const samples = series.get(key);
  const end = samples.at(-1).time;
  const span = Math.max(MIN_PLOT_MS, end - samples[0].time);
  const peak = Math.max(...samples.map((sample) => sample.value));
  const runs = [];
  samples.forEach(({ time, value }, index) => {
    if (!index || time - samples[index - 1].time > GAP_MS) runs.push([]);
    runs.at(-1).push([100 - (100 * (end - time)) / span, 97 - (88 * value) / (peak || 1)].map((n) => n.toFixed(1)));
  });
  return svg(
    "svg",
    { class: "plot", viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" },
    svg("title", {}, `Peak since ${clock(samples[0].time)}: ${format(peak)}`),
    svg("path", { class: "area", d: runs.map((run) => `M${run[0][0]},100 ${run.join(" ")}V100Z`).join("") }),
    svg("path", { class: "line", d: runs.map((run) => `M${run.join(" ")}`).join("") }),
  );
}

const share = (used, limit) => (limit ? Math.min(1, used / limit) : Number(used > 0));
const toneOf = (fraction) => (fraction >= FULL ? "bad" : fraction >= TIGHT ? "warn" : "good");

function meter(fraction) {
  const percent = `${fraction ? Math.max(1, 100 * fraction).toFixed(1) : 0}%`;
  const attributes = { class: `meter ${toneOf(fraction)}`, "aria-hidden": "true" };
  return svg("svg", attributes, svg("rect", { width: percent, height: "100%", rx: 3 }));
}

// Sections

function tile(title, tone, figure, caption, chart, gauge) {
  const text = html("div", "", html("h3", "", title), html("strong", "", figure), small(caption), gauge);
  return html("article", `card tile ${tone}`, text, chart);
}

function showTotals(status) {
  const budget = (title, key) => {
    const { used_bytes: used, limit_bytes: limit } = status[key];
    const fraction = share(used, limit);
    const caption = `${Math.round(100 * fraction)}% of ${size(limit)}`;
    return tile(title, toneOf(fraction), size(used), caption, plot(key, size), meter(fraction));
  };
  const { rdma_connections: rdma, tcp_connections: tcp } = status;
  const fallbacks = `${plural(sum(Object.values(status.fallbacks)), "fallback")} since start`;
  show(
    "totals",
    tile("Connections on RDMA", "good", count(rdma), plural(status.devices, "device"), plot("rdma", count)),
    tile("Connections on TCP", tcp ? "warn" : "good", count(tcp), fallbacks, plot("tcp", count)),
    budget("Queue memory", "queue_memory"),
    budget("Pool", "pool"),
  );
}

function portRow(port) {
  const tone = { active: "good", down: "bad" }[port.state] ?? "warn";
  const link = { infiniband: "InfiniBand", ethernet: "Ethernet" }[port.link_layer];
  const facts = [link, port.rate_gbps && `${port.rate_gbps} Gb/s`, ...port.netdevs.map(printable)];
  const state = html("span", `state ${tone}`, `Port ${port.number} ${port.state}`);
  return html("div", "row", state, html("small", "end", facts.filter(Boolean).join(" · ")));
}

function headroom(title, used, limit) {
  const text = limit ? `${count(Math.max(0, limit - used))} free of ${count(limit)}` : "limit unknown";
  const row = html("div", "row", html("span", "", title), html("small", "end", text));
  return limit ? [row, meter(share(used, limit))] : [row];
}

function deviceCard(device) {
  const title = [html("h3", "", printable(device.name)), small(printable(device.driver))];
  const waiting = device.setups_waiting ? `, ${plural(device.setups_waiting, "setup")} waiting` : "";
  return html(
    "article",
    "card device",
    html("div", "row", title, device.simulated && badge("simulated", "simulated end")),
    html("div", "", device.ports.length ? device.ports.map(portRow) : small("No ports.")),
    html("div", "", headroom("QPs", device.qps, device.max_qp), headroom("MRs", device.mrs, device.max_mr)),
    !device.usable && html("div", "", html("p", "muted", `No grants: ${printable(device.unusable_because)}`)),
    html("div", "load", small(`${plural(device.qps, "QP")} in use${waiting}`), plot(`device ${device.id}`, count)),
  );
}

const workload = (holder) => (holder.slurm_job && `Slurm job ${holder.slurm_job}`) ||
  (holder.pod && `pod ${holder.pod}`) || holder.job?.replace(/^unit:/, "") || holder.unit;

function holderName(holder) {
  const origin = holder.kind === "http" ? "over HTTP" : holder.command && holder.name;
  const facts = [origin, holder.user, workload(holder), !holder.managed && "unmanaged"];
  const name = html("span", "name", printable(holder.command || holder.name));
  return [name, small(printable(facts.filter(Boolean).join(" · ")))];
}

function pinned({ pinned_bytes: used, memlock_limit_bytes: limit, memlock_exempt: exempt }) {
  if (!used) return null;
  if (limit == null || exempt) return size(used);
  const fraction = share(used, limit);
  return [html("span", fraction >= TIGHT ? `toned ${toneOf(fraction)}` : "", size(used)), small(`of ${size(limit)}`)];
}

const figure = (label, key, format) => [label, "number", (row) => (row[key] ? format(row[key]) : null)];
const KERNEL_COLUMNS = [
  figure("QPs", "qps", count),
  figure("CQs", "cqs", count),
  figure("MRs", "mrs", count),
  figure("Registered", "mr_bytes", size),
  ["Pinned", "number", pinned],
];

/** The kernel knows nothing of simulated devices, so its columns are left out where they would all be blank. */
function holderTable(rows, ...columns) {
  const known = rows.some((row) => KERNEL_COLUMNS.some(([, , content]) => content(row)));
  const first = [["Holder", "text", holderName], figure("Connections", "connections", count)];
  return table([...first, ...(known ? KERNEL_COLUMNS : []), ...columns], rows);
}

function when(seconds, now) {
  const title = new Date(1000 * seconds).toLocaleString();
  return fill(html("span", ""), { title }, [ago(now - 1000 * seconds)]);
}

function showHolders({ holders, exited, now }) {
  const wanted = byId("filter").value.trim().toLowerCase();
  const matches = (holder) =>
    [holder.name, holder.command, holder.user, holder.unit, workload(holder)].some((text) =>
      text?.toLowerCase().includes(wanted),
    );
  const weight = (holder) => Math.max(holder.used_bytes + holder.queue_bytes, holder.mr_bytes, holder.pinned_bytes);
  const rows = holders.items.filter(matches).sort((a, b) => weight(b) - weight(a) || b.qps - a.qps);
  const notes = [
    rows.length > MAX_ROWS && `The ${MAX_ROWS} largest of ${count(rows.length)}.`,
    holders.next && `Only the first ${count(MAX_ITEMS)} of ${count(holders.total)} were read: see rdmactl holders.`,
    rows.some((holder) => !holder.managed) && "Counts are lower bounds: the kernel does not list every object.",
  ].filter(Boolean);
  const nobody = empty(wanted ? "No holder matches the filter." : "Nobody holds anything.");
  const booked = [figure("Queues", "queue_bytes", size), figure("Pool", "used_bytes", size)];
  const listing = rows.length ? holderTable(rows.slice(0, MAX_ROWS), ...booked) : nobody;
  show("holders", listing, notes.length && note(notes.join(" ")));

  const gone = exited.items.filter(matches).sort((a, b) => b.exited_at - a.exited_at);
  const peaks = gone.slice(0, MAX_PAST_ROWS).map((holder) => ({ ...holder, ...holder.peak }));
  const ended = [figure("Locked", "locked_bytes", size), ["Exited", "number", (each) => when(each.exited_at, now)]];
  byId("exited").parentNode.hidden = !gone.length;
  show("exited", holderTable(peaks, ...ended), moreOf(gone.length, MAX_PAST_ROWS));
}

function showQuotas(quotas) {
  const use = (used, limit, format) =>
    limit == null ? format(used) : [`${format(used)} of ${format(limit)}`, meter(share(used, limit))];
  const failure = ({ error }) => error && html("small", "toned bad", `rdma.max is not set: ${printable(error)}`);
  const columns = [
    ["Subject", "text", (quota) => [html("span", "name", printable(quota.subject)), failure(quota)]],
    ["Connections", "", (quota) => use(quota.connections, quota.max_connections, count)],
    ["Memory", "", (quota) => use(quota.used_bytes, quota.limit_bytes, size)],
  ];
  const rows = [...quotas].sort((a, b) => Boolean(b.error) - Boolean(a.error) || b.used_bytes - a.used_bytes);
  byId("quotas").parentNode.hidden = !quotas.length;
  show("quotas", table(columns, rows.slice(0, MAX_ROWS)), moreOf(quotas.length, MAX_ROWS));
}

const moreOf = (total, shown) => total > shown && note(`${count(total - shown)} more are not shown.`);

function showFallbacks({ recent_fallbacks: recent, fallbacks }, now) {
  const columns = [
    ["Holder", "text name", (each) => printable(each.holder)],
    ["When", "muted", (each) => when(each.time, now)],
    ["Reason", "", (each) => badge(each.reason, "warn")],
    ["Device", "", (each) => printable(each.device) || null],
    ["Why", "text", (each) => printable(each.detail)],
  ];
  const totals = Object.entries(fallbacks).filter(([, times]) => times).sort((a, b) => b[1] - a[1]);
  show(
    "fallbacks",
    recent.length ? table(columns, recent.slice(0, MAX_PAST_ROWS)) : empty("No connection has fallen back."),
    totals.length && note(`Since start: ${totals.map(([reason, times]) => `${reason} ${count(times)}`).join(", ")}`),
  );
}

function showMads(mads) {
  const depth = (queue) => {
    const { queued, max_messages: most, queued_bytes: bytes, max_bytes: room } = queue;
    const fraction = Math.max(share(bytes, room), most ? share(queued, most) : 0);
    return [most ? `${count(queued)} of ${count(most)}` : `${count(queued)} (${size(bytes)})`, meter(fraction)];
  };
  const place = (queue) => [`${printable(queue.device)}/${queue.port}`, queue.state !== "active" && small("removed")];
  const columns = [
    ["Holder", "text name", (queue) => printable(queue.holder)],
    ["Port", "", place],
    ["Class", "", (queue) => html("code", "", `0x${queue.mgmt_class.toString(16).padStart(2, "0")}`)],
    ["Queued", "", depth],
    ["Trend", "", (queue) => plot(`mad ${queue.id}`, count)],
    figure("Peak", "high_water", count),
    figure("Dropped", "dropped", (dropped) => html("span", "toned bad", count(dropped))),
    figure("Timeouts", "timeouts", count),
    ["Noisiest", "number", ({ noisiest: [source] }) => source && (source.gid ?? `LID ${source.lid}`)],
  ];
  const rows = [...mads.items].sort((a, b) => b.dropped - a.dropped).slice(0, MAX_ROWS);
  show("mads", rows.length ? table(columns, rows) : empty("Nobody subscribes to MADs."), moreOf(mads.total, MAX_ROWS));
}

function showPulse(text, tone) {
  byId("pulse").textContent = text;
  byId("pulse").className = `state ${tone}`;
}

function showAll(snapshot) {
  const { status, devices, mads, now } = snapshot;
  document.title = `${printable(status.hostname)}${status.simulated ? " (simulated)" : ""} · rdmad`;
  show("hostname", new Text(printable(status.hostname)));
  show("version", new Text(`rdmad ${status.version}`));
  byId("simulated").hidden = !status.simulated;
  byId("monitor-only").hidden = !status.monitor_only;
  showPulse(...(status.ready ? ["live", "good"] : ["starting", "warn"]));
  showTotals(status);
  const none = html("div", "card", empty(status.ready ? "This host has no RDMA device." : "Looking for devices."));
  show("devices", devices.items.length ? devices.items.map(deviceCard) : none);
  showHolders(snapshot);
  showQuotas(status.quotas);
  showFallbacks(status, now);
  showMads(mads);
  document.querySelector("main").hidden = false;
}

// Polling

let latest = null;

async function get(path) {
  const response = await fetch(`v1/${path}`, { cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error(`it gave status ${response.status}`);
  // The daemon's clock, since the browser's may differ from the one that stamped the fallbacks.
  return { ...(await response.json()), now: Date.parse(response.headers.get("Date")) || Date.now() };
}

async function fetchSnapshot() {
  const lists = ["devices?", "holders?", "holders?state=exited&", "mad/subscriptions?"];
  const paths = ["status", ...lists.map((path) => `${path}limit=${MAX_ITEMS}`)];
  const [status, devices, holders, exited, mads] = await Promise.all(paths.map(get));
  return { status, devices, holders, exited, mads, now: status.now, fetchedAt: Date.now() };
}

function showOutage(error) {
  const causes = { TimeoutError: `no reply within ${PATIENCE_MS / 1000} s`, TypeError: "it cannot be reached" };
  const cause = causes[error.name] ?? error.message;
  const age = latest ? ` What you see is from ${clock(latest.fetchedAt)}.` : "";
  show("notice", new Text(`rdmad is not answering: ${cause}.${age} This page keeps trying.`));
  showPulse("no answer", "bad");
  document.title = "No answer · rdmad";
}

async function refresh() {
  const snapshot = await fetchSnapshot().catch(showOutage);
  byId("notice").hidden = Boolean(snapshot);
  document.body.classList.toggle("stale", !snapshot);
  if (!snapshot) return;
  latest = snapshot;
  record(snapshot.fetchedAt, snapshot);
  showAll(snapshot);
}

async function poll() {
  // A forgotten tab should cost the host nothing.
  if (document.hidden && latest) {
    document.addEventListener("visibilitychange", poll, { once: true });
    return;
  }
  try {
    await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

byId("filter").addEventListener("input", () => showHolders(latest));
poll();
