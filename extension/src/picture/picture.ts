/** A stage as a picture that can be panned, zoomed, searched and saved. A click opens or closes a module. */

import { download, fill, h, iconButton, svg } from "../dom";
import { plural } from "../format";
import { type Model } from "../model";
import { type Row, type Sheet } from "../sheets";
import { type Box, boxesOf, initiallyOpen, type Operation, operationsOf, shortName } from "./folding";
import { type Layout, LayoutEngine } from "./layout";
import { Viewport } from "./viewport";

const MOST_BOXES = 1500;
const LONGEST_LABEL = 44;
const EXPORTED_STYLES = ["fill", "stroke", "stroke-width", "stroke-dasharray", "font-family", "font-size"];
let pictures = 0;

export class Picture {
  readonly element: HTMLElement;
  private viewport = new Viewport();
  private message = h("div", { class: "cl-picture-message", role: "status" });
  private arrow = `cl-arrow-${pictures++}`;
  private engine: LayoutEngine;
  private operations: Operation[];
  private open: Set<string>;
  private drawn: { box: Box; shape: SVGGElement }[] = [];
  private layout?: Layout;
  private found?: Operation; // The modules around it are open for as long as a search has stopped at it.
  private rows: Row[];

  constructor(
    private model: Model,
    private sheet: Sheet,
  ) {
    this.engine = new LayoutEngine(model.host);
    this.rows = sheet.rows;
    this.operations = operationsOf(model, sheet);
    this.open = initiallyOpen(this.operations);
    const controls = h(
      "div",
      "cl-picture-controls",
      iconButton("plus", "Zoom in", () => this.viewport.zoom(1.3)),
      iconButton("minus", "Zoom out", () => this.viewport.zoom(1 / 1.3)),
      iconButton("expand", "Fit the picture", () => this.layout && this.viewport.fit(this.layout)),
      iconButton("download", "Save as SVG", () => this.save()),
    );
    this.element = h("div", "cl-picture", this.viewport.element, controls, this.message);
    model.selected.connect(() => this.followSelection());
    model.replaced.connect(() => this.takeReport());
    void this.draw();
  }

  showFound(row?: Row): void {
    const operation = this.operations.find(({ rows }) => row && rows.includes(row));
    if (!operation || operation === this.found) return;
    this.found = operation;
    this.model.select(row);
    void this.draw(operation);
  }

  private takeReport(): void {
    if (this.rows === this.sheet.rows) return;
    this.rows = this.sheet.rows;
    const before = new Set(this.operations.flatMap(({ path }) => path));
    this.operations = operationsOf(this.model, this.sheet);
    for (const module of initiallyOpen(this.operations)) if (!before.has(module)) this.open.add(module);
    void this.draw();
  }

  /** What a search has opened stays open once the user goes on from there. */
  private toggle(module: string, centre?: Operation): void {
    for (const opened of this.found?.path ?? []) this.open.add(opened);
    this.found = undefined;
    if (!this.open.delete(module)) this.open.add(module);
    void this.draw(centre);
  }

  private async draw(centre?: Operation): Promise<void> {
    const isFirst = !this.layout;
    const boxes = boxesOf(this.operations, new Set([...this.open, ...(this.found?.path ?? [])]));
    if (boxes.length > MOST_BOXES) {
      this.message.textContent = `That would be more than ${MOST_BOXES} boxes. Close a module first.`;
      this.open = new Set(this.drawn.flatMap(({ box }) => box.inside));
      return;
    }
    const labels = boxes.map(labelOf);
    this.message.textContent = "Laying out…";
    try {
      this.layout = await this.engine.lay(boxes, labels);
    } catch (error) {
      this.message.textContent = `The picture could not be laid out. ${(error as Error).message}`;
      return;
    }
    this.message.textContent = "";
    this.paint(this.layout, boxes, labels);
    const focus = this.layout.boxes[boxes.findIndex((box) => centre && box.operations.includes(centre))];
    if (focus) this.viewport.centre(focus);
    else if (isFirst) this.viewport.start(this.layout, this.layout.boxes.toSorted((a, b) => a.y - b.y)[0]);
  }

  private paint(layout: Layout, boxes: Box[], labels: string[]): void {
    const hadFocus = this.viewport.element.contains(document.activeElement);
    const modules = layout.modules.map(({ name, ...place }) => {
      const label = svg("text", { x: place.x + 7, y: place.y + 15 }, `▾ ${shortName(name)}`);
      const first = this.operations.find(({ path }) => path.includes(name));
      const close = () => this.toggle(name, first);
      return svg("g", "cl-module", svg("rect", { ...place, rx: 5 }), control(`Close ${name}`, close, label));
    });
    this.drawn = boxes.map((box, index) => {
      const { x = 0, y = 0, width, height } = layout.boxes[index] ?? {};
      const label = svg("text", { x: x + 8, y: y + 16 }, labels[index]);
      const title = box.opens ? `Open ${box.label}` : box.label;
      const shape = control(title, () => this.activate(box), svg("rect", { x, y, width, height, rx: 4 }), label);
      shape.classList.add(box.opens ? "cl-closed" : "cl-node");
      return { box, shape };
    });
    const head = {
      id: this.arrow,
      viewBox: "0 0 8 8",
      refX: 8,
      refY: 4,
      markerWidth: 6,
      markerHeight: 6,
      orient: "auto",
    };
    fill(this.viewport.content, [
      svg("marker", head, svg("path", { class: "cl-arrow", d: "M0 0 8 4 0 8z" })),
      ...modules,
      ...layout.edges.map((d) => svg("path", { class: "cl-edge", d, "marker-end": `url(#${this.arrow})` })),
      ...this.drawn.map(({ shape }) => shape),
    ]);
    if (hadFocus) this.viewport.element.focus();
    this.paintMarks();
  }

  private activate({ opens, operations: [first] }: Box): void {
    if (opens) this.toggle(opens, first);
    else this.model.select(first?.rows[0]);
  }

  private paintMarks(): boolean[] {
    const { marked } = this.model.selection;
    return this.drawn.map(({ box, shape }) =>
      shape.classList.toggle(
        "cl-marked",
        box.operations.some(({ rows }) => rows.some((row) => marked.has(row))),
      ),
    );
  }

  private followSelection(): void {
    const first = this.layout?.boxes[this.paintMarks().indexOf(true)];
    if (first && this.model.selection.row?.sheet !== this.sheet.name) this.viewport.centre(first);
  }

  /** The file has the colours of the present theme written into it. */
  private save(): void {
    if (!this.layout) return;
    const { content } = this.viewport;
    const copy = content.cloneNode(true) as SVGGElement;
    const originals = content.querySelectorAll("rect, path, text");
    copy.removeAttribute("transform");
    copy.querySelectorAll("rect, path, text").forEach((element, index) => {
      const style = getComputedStyle(originals.item(index));
      for (const name of EXPORTED_STYLES) element.setAttribute(name, style.getPropertyValue(name));
    });
    const [width, height] = [this.layout.width + 16, this.layout.height + 16];
    const paper = svg("rect", { x: -8, y: -8, width, height, fill: getComputedStyle(this.element).backgroundColor });
    const file = svg("svg", { viewBox: `-8 -8 ${width} ${height}`, width, height }, paper, copy);
    download(`${this.sheet.name}.svg`, new XMLSerializer().serializeToString(file), "image/svg+xml");
  }
}

function labelOf({ label, opens, operations }: Box): string {
  if (opens) return `▸ ${label} · ${plural(operations.length, "node")}`;
  return label.length > LONGEST_LABEL ? `${label.slice(0, LONGEST_LABEL - 1)}…` : label;
}

function control(title: string, act: () => void, ...shapes: SVGElement[]): SVGGElement {
  const onkeydown = (event: KeyboardEvent) => event.key === "Enter" && act();
  return svg("g", { role: "button", tabindex: 0, onclick: act, onkeydown }, svg("title", {}, title), ...shapes);
}
