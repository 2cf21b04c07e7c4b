// A card for each device, and for each that is lost.

import { badge, empty, html, keyed, show, small } from "./dom.js";
import { toneOfFinding } from "./findings.js";
import { narrowed } from "./lists.js";
import { meter, plot, share } from "./plots.js";
import { count, joined, lasting, plural, printable } from "./text.js";

export const deviceSamples = (devices) => devices.items.map((device) => [`device ${device.id}`, device.qps]);

/** The subject of a finding about a port is DEVICE/PORT. */
const deviceOf = (finding) => finding.subject.split("/")[0];

function portRow(port) {
  const tone = { active: "good", down: "bad" }[port.state] ?? "warn";
  const link = { infiniband: "InfiniBand", ethernet: "Ethernet" }[port.link_layer];
  const facts = joined(link, port.rate_gbps && `${port.rate_gbps} Gb/s`, ...port.netdevs);
  const state = html("span", `state ${tone}`, `Port ${port.number} ${port.state}`);
  return html("div", "row", state, html("small", "end", facts));
}

function headroom(title, used, limit) {
  const text = limit ? `${count(Math.max(0, limit - used))} free of ${count(limit)}` : "limit unknown";
  const row = html("div", "row", html("span", "", title), html("small", "end", text));
  return limit ? [row, meter(share(used, limit))] : [row];
}

function card(device, findings) {
  const tones = new Map(findings.map((each) => [each.id, toneOfFinding(each)]));
  const marks = [...tones].map(([id, tone]) => badge(id, tone));
  const title = [html("h3", "", printable(device.name)), small(joined(device.driver, device.firmware))];
  const waiting = device.setups_waiting ? `, ${plural(device.setups_waiting, "setup")} waiting` : "";
  const parts = [
    html("div", "row", title, marks, device.simulated && badge("simulated", "simulated end")),
    !device.usable && keyed("unusable", html("div", "banner", `No grants: ${printable(device.unusable_because)}`)),
    html("div", "", device.ports.length ? device.ports.map(portRow) : small("No ports.")),
    html("div", "", headroom("QPs", device.qps, device.max_qp), headroom("MRs", device.mrs, device.max_mr)),
    html("div", "load", small(`${plural(device.qps, "QP")} in use${waiting}`), plot(`device ${device.id}`, count)),
  ];
  const tone = findings.length ? `marked ${toneOfFinding(findings[0])}` : "";
  return keyed(device.id, html("article", `card device ${tone}`, parts));
}

function lostCard(name, finding, status) {
  const parts = [
    html("div", "row", html("h3", "", printable(name)), badge(finding.id)),
    html("div", "banner", "Gone ", lasting(finding.since, status)),
    html("div", "", html("p", "", printable(finding.evidence))),
  ];
  return keyed(name, html("article", `card device marked ${toneOfFinding(finding)}`, parts));
}

export function showDevices({ devices, status }, findings, search) {
  const present = new Set(devices.items.map((device) => device.name));
  const lost = findings.filter((each) => each.id === "port_lost" && !present.has(deviceOf(each)));
  const texts = (device) => [device.name, device.driver, ...device.ports.flatMap((port) => port.netdevs)];
  const cards = [
    ...narrowed([...new Map(lost.map((each) => [deviceOf(each), each]))], search, ([name]) => [name]).map((each) => lostCard(...each, status)),
    ...narrowed(devices.items, search, texts).map((device) => card(device, findings.filter((each) => deviceOf(each) === device.name))),
  ];
  const why = search ? "No device matches the filter." : status.ready ? "This host has no RDMA device." : "Looking for devices.";
  show("devices", cards.length ? cards : html("div", "card", empty(why)));
  return cards.length;
}
