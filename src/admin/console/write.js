// One write: what is known of it, what can be done, and what has been.

import * as api from "./api.js";
import { box, empty, h, heading, p, small } from "./dom.js";
import { events } from "./history.js";
import { actions } from "./settle.js";
import * as words from "./words.js";

/** @typedef {import("./api.js").Write} Write */

/** @type {Record<string, string>} */
const STATES = {
  unknown: "Held. It was sent to your API, and nobody knows whether it ran.",
  running: "Running. The proxy is waiting for your API's answer.",
  done: "Settled. Retries get its stored answer.",
  reference: "This is not a write, but a business reference that one has taken.",
  unreadable: "This record cannot be read. A newer version may have written it.",
};

/** @param {import("./main.js").Context} context */
export async function writePage({ id, reload }) {
  const isId = /^[0-9a-f]{32}$/.test(id);
  const found = isId ? await Promise.all([api.write(id), api.history({ record: id })]) : null;
  const [write, past] = found ?? [null, { events: [] }];
  if (!write && past.events.length === 0) {
    return [empty("No such write", "The id may be mistyped, or its record may have expired.")];
  }
  return [
    write
      ? heading(words.request(write), STATES[write.state] ?? write.state)
      : heading(past.events[0].route ?? "A write", "No longer stored. A retry will run afresh."),
    write && facts(write),
    write?.state === "unknown" && decision(write, reload),
    h("h2", {}, "History"),
    past.events.length > 0
      ? h("ul", { className: "list events" }, ...events(past.events, !write))
      : p("Nothing has been noted yet."),
  ];
}

/** @param {Write} write */
function facts(write) {
  const { held_since: since, expires_in: left, last_lookup: lookup } = write;
  /** @param {string | null} text */
  const code = (text) => text && h("code", {}, text);
  const noted = Object.entries(write.note).map(([name, it]) => [name, h("strong", {}, it)]);
  const rows = [
    ...noted,
    ["Why it is held", words.cause(write.cause)],
    ["Stored status", write.status?.toString()],
    ["Sent", write.created_at && words.moment(write.created_at)],
    ["Held for", since && words.age(since)],
    ["Expires", left !== null && `In ${words.duration(left)}. After that, a retry runs again.`],
    ["Last lookup", lookup && `${words.finding(lookup.result)}, ${words.age(lookup.at)} ago`],
    ["Route", write.route],
    ["Record id", code(write.id)],
    ["Call id in the log", code(write.call_id)],
  ];
  const pairs = rows.flatMap(([name, it]) => (it ? [h("dt", {}, name), h("dd", {}, it)] : []));
  return h("dl", { className: "card facts" }, ...pairs);
}

/** @param {Write} write @param {() => unknown} reload */
function decision(write, reload) {
  const { lookUp, ran, didNotRun } = actions(() => [write], reload);
  lookUp.disabled = !write.has_lookup;
  return box(
    "",
    h("h2", {}, "What happened to it?"),
    p("Find it in your API's own data or logs. If you cannot tell yet, leave it held."),
    write.may_still_run &&
      box("warning", p("It may still run. Not finding it now does not mean that it never will.")),
    write.has_checkpoint &&
      box("warning", p("Part of it ran: your API saved a checkpoint, from which a retry resumes.")),
    box("row", lookUp, ran, didNotRun),
    !write.has_lookup &&
      small("It has no lookup to run. The setting recovery.background keeps one."),
  );
}
