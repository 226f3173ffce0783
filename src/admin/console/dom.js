// Builds elements. Strings only ever become text nodes, since many of them come from clients.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {NoInfer<Partial<HTMLElementTagNameMap[Tag]>>} properties
 * @returns {NoInfer<HTMLElementTagNameMap[Tag]>}
 * @param {Child[]} children
 */
export function h(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, properties);
  fill(element, ...children);
  return element;
}

/** @param {Element} element @param {Child[]} children */
export function fill(element, ...children) {
  element.replaceChildren(...children.flatMap((child) => child || []));
}

/** One of the elements of index.html. @param {string} selector */
export const part = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

/** @param {string} className @param {Child[]} children */
export const box = (className, ...children) => h("div", { className }, ...children);

/** @param {Child[]} children */
export const p = (...children) => h("p", {}, ...children);

/** @param {Child[]} children */
export const small = (...children) => h("small", {}, ...children);

/** @param {string} label @param {() => unknown} onclick */
export const button = (label, onclick) => h("button", { type: "button", onclick }, label);

/** @param {string} label @param {HTMLElement} input @param {string} [hint] */
export const field = (label, input, hint) =>
  h("label", { className: "field" }, label, input, hint && small(hint));

/** @param {string} title @param {string} text */
export const heading = (title, text) =>
  box("", h("h1", {}, title), h("p", { className: "soft" }, text));

/** @param {string} title @param {Child[]} text */
export const empty = (title, ...text) => box("card empty", h("h2", {}, title), p(...text));

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** @param {unknown} error @param {() => unknown} retry */
export function failure(error, retry) {
  const card = empty("This could not be loaded", messageOf(error));
  card.role = "alert";
  card.append(button("Try again", retry));
  return card;
}

/** `bdi` keeps right-to-left text from reordering its neighbours. @param {Record<string, string>} values */
export function note(values) {
  const pairs = Object.entries(values).map(([name, value]) =>
    h("span", {}, small(name.replace(/^(body|header)\./, "")), " ", h("bdi", {}, value)),
  );
  return box("note", ...pairs);
}

/** Says what an action came to, above the page. @param {Child[]} children */
export function announce(...children) {
  fill(part("#notice"), ...children);
  scrollTo(0, 0);
}

/** Shows a form as a modal dialog, which is removed when it closes. @param {string} title @param {HTMLFormElement} form */
export function modal(title, form) {
  const dialog = h("dialog", { ariaLabel: title }, h("h2", {}, title), form);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}
