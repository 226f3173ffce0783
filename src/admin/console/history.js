// What has become of held writes.

import * as api from "./api.js";
import { announce, box, button, empty, h, heading, messageOf, note, p, small } from "./dom.js";
import * as words from "./words.js";

export async function historyPage() {
  const list = h("ul", { className: "list events" });
  let cursor = "";
  const more = button("Show older", async () => {
    more.disabled = true;
    await load().catch((error) => announce(box("warning", p(messageOf(error)))));
    more.disabled = false;
  });

  async function load() {
    const page = await api.history({ cursor });
    list.append(...events(page.events, true));
    cursor = page.next ?? "";
    more.hidden = !cursor;
  }

  await load();
  return [
    heading("History", "What has become of held writes in the last 30 days, newest first."),
    list.hasChildNodes() || cursor
      ? list
      : empty("Nothing yet", "When a write is held or settled, this shows who did it and why."),
    more,
  ];
}

/** @param {api.Entry[]} entries @param {boolean} namesWrite */
export function events(entries, namesWrite) {
  return entries.map((entry) => {
    const why = entry.action === "held" ? words.cause(entry.cause) : entry.reason;
    const link = h("a", { href: `#/write/${entry.record}` }, entry.route ?? entry.record);
    return h(
      "li",
      {},
      small(words.moment(entry.at)),
      box(
        "",
        h("strong", {}, words.action(entry.action)),
        why && box("", why),
        entry.by && entry.action !== "held" && small("by ", h("bdi", {}, entry.by)),
      ),
      namesWrite && box("", link, note(entry.note)),
    );
  });
}
