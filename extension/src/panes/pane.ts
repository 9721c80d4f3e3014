/** What every pane is, and the parts that several share. */

import { DISCONNECTED } from "../channel";
import { type Measurement } from "../document";
import { button, type Child, fill, h, prose } from "../dom";
import { type Model } from "../model";

export interface Pane {
  body: HTMLElement;
  tools?: Child[]; // For its title bar.
  /** Go to a break or a measurement, for a piece of advice that points here. */
  goTo?(index: number): void;
  scrollTo?(step: Measurement): void; // To the kernel that does its work.
}

/** A pane before it is built. Most never are. */
export interface PaneKind {
  name: string;
  title: string;
  summary: string;
  build(): Pane;
}

export function section(title: string, ...children: Child[]): HTMLElement {
  return h(
    "section",
    "cl-section",
    h("div", { class: "cl-label", role: "heading", "aria-level": 4 }, title),
    ...children,
  );
}

export function facts(entries: Iterable<[string, Child]>): HTMLElement {
  return h("div", "cl-facts", ...[...entries].flatMap(([name, value]) => [h("span", {}, name), h("span", {}, value)]));
}

export function paragraph(text: string, className = ""): HTMLElement {
  return h("div", `cl-paragraph ${className}`, ...prose(text));
}

export function bar(share: number): HTMLElement {
  return h("span", "cl-bar", h("span", { style: `width: ${Math.min(share, 1) * 100}%` }));
}

/** A button that asks the kernel something, and shows the wait, the answer or the failure in `status`. */
export function liveButton(model: Model, label: string, status: HTMLElement, act: () => Promise<Child[]>): HTMLElement {
  const control = button(label, () => {
    if (!model.connected) return fill(status, [paragraph(DISCONNECTED, "cl-problem")]);
    if (control.ariaDisabled === "true") return;
    control.ariaDisabled = "true"; // A button that is really disabled loses the focus.
    fill(status, [paragraph("Waiting for the kernel…", "cl-muted")]);
    act()
      .catch((error: Error) => [paragraph(error.message, "cl-problem")])
      .then((children) => fill(status, children))
      .finally(() => (control.ariaDisabled = null));
  });
  return control;
}

export function statusArea(): HTMLElement {
  return h("div", { class: "cl-status", role: "status" });
}
