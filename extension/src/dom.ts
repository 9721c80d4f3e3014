/** Building elements. Strings become text nodes and nothing else, which is what keeps a user's text as text. */

export type Child = Node | string | null | false | undefined;
type Attributes = Record<string, string | number | boolean | undefined | ((event: never) => void)>;

export function h<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  attributes: Attributes | string = {},
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  return furnish(document.createElement(tag), attributes, children);
}

export function svg<Tag extends keyof SVGElementTagNameMap>(
  tag: Tag,
  attributes: Attributes | string = {},
  ...children: Child[]
): SVGElementTagNameMap[Tag] {
  return furnish(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** A string in place of the attributes is the class. A function is a listener, named as in "onclick". */
function furnish<T extends Element>(element: T, attributes: Attributes | string, children: Child[]): T {
  for (const [name, value] of Object.entries(typeof attributes === "string" ? { class: attributes } : attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value as EventListener);
    else if (name.startsWith("aria-") ? value !== undefined : value !== undefined && value !== false) {
      element.setAttribute(name, String(value));
    }
  }
  fill(element, children);
  return element;
}

export function fill(element: Element, children: Child[]): void {
  keepingFocus(element, () => {
    const fragment = document.createDocumentFragment();
    for (const child of children) if (child) fragment.append(child);
    element.replaceChildren(fragment);
  });
}

/**
 * As `fill`, but what is there already stays, and with it the focus, selected text and a click that is under way.
 * An element that stays keeps its old listeners, so these may depend only on what its attributes say.
 */
export function patch(element: Element, children: Child[]): void {
  const nodes = children.flatMap((child) => (!child ? [] : typeof child === "string" ? new Text(child) : child));
  keepingFocus(element, () => {
    for (const [index, node] of nodes.entries()) {
      const old = element.childNodes[index];
      if (!old) element.append(node);
      else if (old.isEqualNode(node)) continue;
      else if (old instanceof Element && old.cloneNode().isEqualNode(node.cloneNode()))
        patch(old, [...node.childNodes]);
      else old.replaceWith(node);
    }
    while (element.childNodes.length > nodes.length) element.lastChild?.remove();
  });
}

/** Focus that fell back to the page would hand the next key to the notebook. */
function keepingFocus(element: Element, change: () => void): void {
  const focused = document.activeElement;
  const inside = element.contains(focused) && (focused instanceof HTMLElement || focused instanceof SVGElement);
  change();
  if (inside && document.activeElement !== focused) {
    (focused.isConnected ? focused : element.closest<HTMLElement>("[tabindex]"))?.focus({ preventScroll: true });
  }
}

/** Leaving the page for a moment costs an element its focus and its scroll position. This gives them back. */
export function keepingPlaces(element: Element, move: () => void): void {
  const scrollers = [...element.querySelectorAll(".cl-page, .cl-timeline, .cm-scroller")];
  const places = scrollers.map(({ scrollLeft: left, scrollTop: top }) => ({ left, top }));
  keepingFocus(element, move);
  scrollers.forEach((scroller, index) => scroller.scrollTo(places[index]));
  for (const listing of element.querySelectorAll(".cl-listing")) listing.dispatchEvent(new Event("moved"));
}

const ICONS = {
  good: "M8 1.5a6.5 6.5 0 1 0 0 13 6.5 6.5 0 0 0 0-13M5 8.2l2.1 2.1L11 6.2",
  warning: "M8 2 1.5 13.5h13zM8 6.5v3.2M8 11.5v.2",
  plain: "M8 1.5a6.5 6.5 0 1 0 0 13 6.5 6.5 0 0 0 0-13M8 7.5V11M8 5v.2",
  close: "m4 4 8 8M12 4l-8 8",
  expand: "M2.5 6V2.5H6M10 2.5h3.5V6M13.5 10v3.5H10M6 13.5H2.5V10",
  maximise: "M3 3h10v10H3zM3 5.5h10",
  columns: "M2 3h12v10H2zM6 3v10M10 3v10",
  search: "M7 2.5a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9M10.3 10.3 14 14",
  picture: "M5.5 1.5h5v4h-5zM1.5 10.5h5v4h-5zM9.5 10.5h5v4h-5zM8 5.5V8M4 10.5V8h8v2.5",
  download: "M8 2v8.5M4.5 7 8 10.5 11.5 7M3 13.5h10",
  tiles: "M2.5 2.5h11v11h-11zM2.5 8h11M8 2.5v11M2.5 5.2 5.2 2.5M2.5 8 8 2.5M5.2 8 8 5.2",
  edit: "m2.5 13.5.7-3L11 2.7 13.3 5l-7.8 7.8z",
  left: "M10 3.5 5.5 8l4.5 4.5",
  right: "M6 3.5 10.5 8 6 12.5",
  up: "M3.5 10 8 5.5l4.5 4.5",
  down: "M3.5 6 8 10.5 12.5 6",
  plus: "M8 3v10M3 8h10",
  minus: "M3 8h10",
  reveal: "M1.5 8C3 5 5.2 3.5 8 3.5S13 5 14.5 8C13 11 10.8 12.5 8 12.5S3 11 1.5 8M8 6a2 2 0 1 0 0 4 2 2 0 0 0 0-4",
  break: "M9.5 1.5 4 9h4l-1.5 5.5L12 7H8z",
};
export type IconName = keyof typeof ICONS;

export function icon(name: IconName): SVGElement {
  return svg("svg", { class: "cl-icon", viewBox: "0 0 16 16", "aria-hidden": true }, svg("path", { d: ICONS[name] }));
}

export function button(label: string, onclick: () => void, attributes: Attributes = {}): HTMLButtonElement {
  return h("button", { type: "button", class: "cl-button", onclick, ...attributes }, label);
}

export function iconButton(name: IconName, label: string, onclick: () => void): HTMLButtonElement {
  return h("button", { type: "button", class: "cl-tool", title: label, "aria-label": label, onclick }, icon(name));
}

/** Text in which `backticks` mark code. */
export function prose(text: string): Child[] {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

/** Text in spans, by the runs that `report/colours.py` describes. Its lengths count code points. */
export function coloured(text: string, colours: string): Child[] {
  const characters = Array.from(text);
  const parts: Child[] = [];
  let start = 0;
  for (const [, letter, length] of colours.matchAll(/([a-z])(\d+)/g)) {
    if (start >= characters.length) break;
    const part = characters.slice(start, (start += Number(length))).join("");
    parts.push(letter === "x" ? part : h("span", `cl-token-${letter}`, part));
  }
  return [...parts, characters.slice(start).join("")];
}

export function download(filename: string, content: string, type = "text/plain"): void {
  const href = URL.createObjectURL(new Blob([content], { type }));
  h("a", { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10_000);
}

/** Something that happens, and those who want to know. */
export class Signal<T = void> {
  private listeners = new Set<(value: T) => void>();

  connect(listener: (value: T) => void): () => void {
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  }

  emit(value: T): void {
    for (const listener of [...this.listeners]) listener(value);
  }
}
