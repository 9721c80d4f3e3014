/** The open panes in rows that fit the width, each in a frame that can be resized, maximised and closed. */

import { fill, h, iconButton, keepingPlaces, Signal } from "./dom";
import { type Pane, type PaneKind } from "./panes/pane";

const NARROWEST_PANE = 235;
const COMFORTABLE_PANE = 340;
const SMALLEST_SHARE = 0.15;

export class Board {
  readonly element = h("div", "cl-board");
  readonly changed = new Signal();
  open: string[] = [];
  private maximised: string | null = null;
  private built = new Map<string, { pane: Pane; frame: HTMLElement }>();
  private columns = 3;

  constructor(public kinds: PaneKind[]) {
    new ResizeObserver(() => {
      const columns = columnsFor(this.element.clientWidth);
      if (!this.element.clientWidth || columns === this.columns) return;
      this.columns = columns;
      requestAnimationFrame(() => this.draw());
    }).observe(this.element);
  }

  /** Panes always stand in the order of the pipeline. */
  show(names: string[]): void {
    this.open = this.kinds.map((kind) => kind.name).filter((name) => names.includes(name));
    this.maximised = null;
    this.draw();
    this.changed.emit();
  }

  toggle(names: string[]): void {
    const shown = names.every((name) => this.open.includes(name));
    this.show(shown ? this.open.filter((name) => !names.includes(name)) : [...this.open, ...names]);
  }

  pane(name: string): Pane | undefined {
    return this.built.get(name)?.pane;
  }

  private draw(): void {
    keepingPlaces(this.element, () => this.arrange());
  }

  private arrange(): void {
    const kinds = this.kinds.filter(({ name }) =>
      this.maximised ? name === this.maximised : this.open.includes(name),
    );
    const frames = kinds.map((kind) => this.frameOf(kind));
    const rows: HTMLElement[] = [];
    for (let left = Math.ceil(frames.length / this.columns); left > 0; left--) {
      const row = frames.splice(0, Math.ceil(frames.length / left));
      for (const frame of row) frame.style.flexGrow = frame.dataset.pane === "source" && row.length === 2 ? "0.7" : "1";
      rows.push(h("div", "cl-board-row", ...row.flatMap((frame, index) => [index > 0 && divider(), frame])));
    }
    fill(this.element, rows.length ? rows : [h("div", "cl-page cl-muted", "Choose a stage above.")]);
    this.element.style.setProperty("--cl-rows", `${this.maximised ? 2 : Math.max(rows.length, 1)}`);
  }

  private frameOf({ name, title, summary, build }: PaneKind): HTMLElement {
    let entry = this.built.get(name);
    if (!entry) {
      const pane = build();
      const header = h(
        "header",
        "cl-pane-header",
        h("span", { class: "cl-pane-title", role: "heading", "aria-level": 3 }, title),
        ...(pane.tools ?? []),
        iconButton("maximise", `Maximise or restore ${title}`, () => {
          this.maximised = this.maximised ? null : name;
          this.draw();
        }),
        iconButton("close", `Close ${title}`, () => this.toggle([name])),
      );
      const about = h("div", { class: "cl-summary", title: summary, tabindex: -1 }, h("span", {}, summary));
      const frame = h(
        "section",
        { class: "cl-pane", "data-pane": name, "aria-label": title },
        header,
        about,
        pane.body,
      );
      this.built.set(name, (entry = { pane, frame }));
    }
    return entry.frame;
  }
}

/** Up to four panes are squeezed into a row. More only go in if each has room. */
function columnsFor(width: number): number {
  return Math.floor(Math.max(Math.min(width / NARROWEST_PANE, 4), width / COMFORTABLE_PANE, 1));
}

/** Drag it, or use the arrow keys, to share the width between its two neighbours. */
function divider(): HTMLElement {
  function moveTo(x: number): void {
    const [left, right] = [element.previousElementSibling as HTMLElement, element.nextElementSibling as HTMLElement];
    const share = (x - left.getBoundingClientRect().left) / (left.offsetWidth + right.offsetWidth);
    const bounded = Math.min(Math.max(share, SMALLEST_SHARE), 1 - SMALLEST_SHARE);
    const total = Number(left.style.flexGrow) + Number(right.style.flexGrow);
    left.style.flexGrow = `${total * bounded}`;
    right.style.flexGrow = `${total * (1 - bounded)}`;
    element.setAttribute("aria-valuenow", `${Math.round(bounded * 100)}`);
  }

  const element: HTMLElement = h("div", {
    class: "cl-divider",
    role: "separator",
    tabindex: 0,
    "aria-orientation": "vertical",
    "aria-label": "Resize the panes",
    "aria-valuenow": 50,
    onpointerdown: (event: PointerEvent) => (element.setPointerCapture(event.pointerId), event.preventDefault()),
    onpointermove: (event: PointerEvent) => element.hasPointerCapture(event.pointerId) && moveTo(event.clientX),
    onkeydown: ({ key }: KeyboardEvent) => {
      const step = key === "ArrowLeft" ? -24 : key === "ArrowRight" ? 24 : 0;
      if (step) moveTo(element.getBoundingClientRect().left + step);
    },
  });
  return element;
}
