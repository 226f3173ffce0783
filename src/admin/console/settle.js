// The three things that an operator can do to held writes, to one or to many.

import * as api from "./api.js";
import { announce, box, button, field, h, messageOf, modal, note, p, small } from "./dom.js";
import * as words from "./words.js";

/**
 * @typedef {import("./api.js").Write} Write
 *
 * @typedef {object} Result
 * @property {string} text What became of a write.
 * @property {boolean} isSettled
 *
 * @typedef {object} Plan
 * @property {string} title
 * @property {string} confirm
 * @property {import("./dom.js").Child[]} content
 * @property {string} [reason] One that will do unless the operator has a better.
 * @property {(write: Write, author: api.Author) => Promise<Result>} apply
 */

const AT_ONCE = 4;
const MAX_NAMED = 3;

/** @param {string} text */
const settled = (text) => ({ text, isSettled: true });
/** @param {string} text */
const unsettled = (text) => ({ text, isSettled: false });

/** @param {() => Write[]} chosen @param {() => unknown} reload */
export function actions(chosen, reload) {
  /** @param {string} label @param {(writes: Write[]) => Plan} plan */
  const action = (label, plan) => button(label, () => ask(chosen(), plan(chosen()), reload));
  return {
    lookUp: action("Look up now", lookUp),
    ran: action("It ran", ran),
    didNotRun: action("It did not run", didNotRun),
  };
}

/** @param {Write[]} writes @returns {Plan} */
function lookUp(writes) {
  return {
    title: `Look up ${words.count(writes.length, "write")}`,
    confirm: "Look up",
    reason: "Looked up from the console",
    content: [p("This asks your API what happened, with a read. No write is sent again.")],
    async apply(write, author) {
      if (!write.has_lookup) return unsettled("Still held. There is no lookup to run.");
      const { result, finding, detail } = await api.lookUp(write.id, author);
      if (result !== "held") return settled(`${words.action(result)}, as the lookup showed.`);
      return unsettled(`Still held. ${words.finding(finding)}${detail ? ` (${detail})` : ""}.`);
    },
  };
}

/** @param {Write[]} writes @returns {Plan} */
function ran(writes) {
  const status = h("input", { name: "status", type: "number", min: "200", max: "599" });
  Object.assign(status, { value: "200", required: true });
  const type = h("input", { name: "type", value: "application/json", required: true });
  const body = h("textarea", { name: "body", rows: 2, spellcheck: false });
  const check = () => {
    const isBroken = body.value && /json/i.test(type.value) && !isJson(body.value);
    body.setCustomValidity(isBroken ? "This is not JSON, so clients could not read it." : "");
  };
  body.oninput = check;
  type.oninput = check;
  const hint =
    writes.length > 1
      ? "All of them get this body, so leave out anything that belongs to one client."
      : "What your API would have answered. It may be empty.";
  return {
    title: `Mark ${words.count(writes.length, "write")} as having run`,
    confirm: "Store this answer",
    content: [
      p("Retries will get this answer, and will not reach your API."),
      box("row", field("Status", status), field("Content type", type)),
      field("Body", body, hint),
    ],
    async apply(write, author) {
      /** @type {Record<string, string>} */
      const headers = body.value ? { "Content-Type": type.value } : {};
      const answer = { status: status.valueAsNumber, headers, body: body.value };
      await api.resolve(write.id, author, answer);
      return settled("Marked as having run. Retries get your answer.");
    },
  };
}

/** @param {Write[]} writes @returns {Plan} */
function didNotRun(writes) {
  /** @param {Write} write */
  const isRisky = (write) => write.may_still_run || write.has_checkpoint;
  /** @param {"may_still_run" | "has_checkpoint"} risk @param {string} text */
  const warn = (risk, text) => {
    const number = writes.filter((write) => write[risk]).length;
    return number > 0 && p(`${writes.length > 1 ? `${number} of these` : "This write"} ${text}`);
  };
  const accept = h("input", { name: "accept", type: "checkbox", required: writes.every(isRisky) });
  const warning = box(
    "warning",
    warn("may_still_run", "may still run: your API could finish it after you have looked."),
    warn("has_checkpoint", "saved a checkpoint, so part of it has run. Freeing forgets that part."),
    h("label", { className: "check" }, accept, "Free anyway. I accept that it could run twice."),
    !accept.required && p("Otherwise only the others are freed."),
  );
  return {
    title: `Free ${words.count(writes.length, "write")} to run again`,
    confirm: "Free to run again",
    content: [
      p("The next retry will reach your API. If the write did run, it will then have run twice."),
      writes.some(isRisky) && warning,
    ],
    async apply(write, author) {
      if (isRisky(write) && !accept.checked) return unsettled("Still held, as it could run twice.");
      await api.free(write.id, author, isRisky(write));
      return settled("Freed. The next retry will run.");
    },
  };
}

/** @param {Write[]} writes @param {Plan} plan @param {() => unknown} reload */
function ask(writes, plan, reload) {
  const text = { required: true, maxLength: 1000, pattern: ".*\\S.*" };
  const reason = h("input", { ...text, name: "reason", value: plan.reason ?? "" });
  const by = h("input", { ...text, name: "by", value: sessionStorage.getItem("by") ?? "" });
  const submit = h("button", { className: "primary" }, plan.confirm);
  const cancel = button("Cancel", () => dialog.close());
  const fields = h(
    "fieldset",
    {},
    names(writes),
    ...plan.content,
    field("Reason", reason, "What you checked. It is kept in the history for 30 days."),
    field("Your name", by),
  );
  const form = h("form", {}, fields, box("row", submit, cancel));
  const dialog = modal(plan.title, form);
  // A stray key must not accept a risk.
  if (document.activeElement?.matches("[name=accept]")) reason.focus();

  form.onsubmit = async (event) => {
    event.preventDefault();
    sessionStorage.setItem("by", by.value);
    fields.disabled = true;
    submit.disabled = true;
    cancel.textContent = "Stop";
    const author = { by: by.value, reason: reason.value };
    const waiting = [...writes];
    /** @type {Result[]} */
    const results = [];
    const work = async () => {
      while (dialog.open) {
        const write = waiting.shift();
        if (!write) return;
        submit.textContent = `${results.length} of ${writes.length} done…`;
        results.push(await plan.apply(write, author).catch(failed));
      }
    };
    await Promise.all(Array.from({ length: AT_ONCE }, work));
    dialog.close();
    await reload();
    report([...results, ...waiting.map(() => unsettled("Left alone, as you stopped."))]);
  };
}

/** Shows which writes a dialog is about. @param {Write[]} writes */
function names(writes) {
  const named = writes
    .slice(0, MAX_NAMED)
    .map((write) => box("", h("bdi", {}, words.request(write)), note(write.note)));
  const rest = writes.length - MAX_NAMED;
  return box("card", ...named, rest > 0 && small(`and ${rest} more`));
}

/** @param {unknown} error */
function failed(error) {
  const isRefusal = error instanceof api.Problem && error.status >= 400 && error.status < 500;
  return unsettled(`${isRefusal ? "Not changed" : "Not confirmed"}. ${messageOf(error)}`);
}

/** @param {Result[]} results */
function report(results) {
  const lines = [...new Set(results.map(({ text }) => text))].map((text) => {
    const number = results.filter((result) => result.text === text).length;
    return p(results.length > 1 && h("strong", {}, `${words.count(number, "write")}: `), text);
  });
  announce(box(results.every(({ isSettled }) => isSettled) ? "news" : "warning", ...lines));
}

/** @param {string} text */
function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}
