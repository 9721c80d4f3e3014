/** A scrolling list of rows that draws only those in view, so that its length costs nothing. */

import { type Child, coloured, fill, h } from "./dom";
import { largest } from "./format";
import { type Model } from "./model";
import { type Row } from "./sheets";

const ROW_HEIGHT = 18; // As in style.css.
const SPARE_ROWS = 8;
const CONTEXT_ROWS = 3; // Shown above a row that is scrolled to.
const ENOUGH_IN_VIEW = 3;
const LONGEST_ROW = 2000;
const STYLES = new Set(["added", "removed", "absorbed", "heading", "plain", "gap", "fold"]);
let listings = 0;

export class Listing {
  readonly element: HTMLElement;
  rows: Row[] = [];
  query = "";
  private id = `cl-listing-${listings++}`;
  private canvas = h("div", "cl-canvas");
  private window = h("div", "cl-window");
  private cursor = -1;
  private pinned = h("div", { class: "cl-pinned", "aria-hidden": true }); // The heading of the rows in view.
  private scrollTop = 0; // Kept here too, for while the list has no size.

  constructor(
    private model: Model,
    label: string,
    private badge: (row: Row) => Child = () => null,
    private choose: (row: Row) => void = (row) => model.select(row),
  ) {
    this.canvas.append(this.window);
    this.element = h(
      "div",
      {
        class: "cl-listing",
        role: "listbox",
        tabindex: 0,
        "aria-label": label,
        onscroll: () => this.onScroll(),
        onmoved: () => this.onResize(),
        onclick: (event: MouseEvent) => this.onClick(event),
        onkeydown: (event: KeyboardEvent) => this.onKey(event),
      },
      this.pinned,
      this.canvas,
    );
    new ResizeObserver(() => this.onResize()).observe(this.element);
  }

  show(rows: Row[]): void {
    this.rows = rows;
    this.cursor = -1;
    const gutter = largest(rows.map((row) => row.gutter?.length ?? 0));
    const width = largest(rows.map((row) => (row.mark === "heading" ? 0 : Math.min(row.text.length, LONGEST_ROW))));
    this.canvas.style.cssText = `height: ${rows.length * ROW_HEIGHT}px; --cl-gutter: ${gutter}; --cl-width: ${width}`;
    this.element.scrollTop = this.scrollTop = 0;
    this.draw();
  }

  /** Bring the selection into view, unless some of it is there already. */
  followSelection(preferred?: Row): void {
    const { row, marked } = this.model.selection;
    const own = row ? this.rows.indexOf(row) : -1;
    const target = own >= 0 ? own : preferred ? this.rows.indexOf(preferred) : -1;
    if (own >= 0) this.cursor = own;
    const isMarkedCode = (next: Row) => marked.has(next) && next.mark !== "heading";
    const code = this.rows.filter(isMarkedCode);
    if (target >= 0) this.reveal(target);
    else if (!code[0]) this.reveal(this.rows.findIndex((next) => marked.has(next)));
    else if (this.visibleRows.filter(isMarkedCode).length < Math.min(code.length, ENOUGH_IN_VIEW)) {
      this.scrollTo(Math.max(this.rows.indexOf(code[0]) - CONTEXT_ROWS, 0));
    }
    this.draw();
  }

  /** Scroll to the next row that passes `test`, going round at the ends. */
  seek(test: (row: Row) => boolean, direction: 1 | -1): void {
    const count = this.rows.length;
    for (let step = 1; step <= count; step++) {
      const index = (((this.cursor + step * direction) % count) + count) % count;
      const row = this.rows[index];
      if (row && test(row)) {
        this.reveal((this.cursor = index));
        return this.draw();
      }
    }
  }

  private reveal(index: number): void {
    const [first, last] = this.visibleRange();
    const pinned = first > 0 ? 1 : 0; // The top row may be under a pinned heading.
    if (index < 0 || (index >= first + pinned && index < last)) return;
    this.scrollTo(index === last && last > first ? first + 1 : Math.max(index - CONTEXT_ROWS, 0));
  }

  get visibleRows(): Row[] {
    return this.rows.slice(...this.visibleRange());
  }

  scrollTo(index: number): void {
    if (index >= 0) this.element.scrollTop = this.scrollTop = index * ROW_HEIGHT;
    this.draw();
  }

  draw(): void {
    const [first, last] = this.visibleRange();
    const start = Math.max(first - SPARE_ROWS, 0);
    this.window.style.top = `${start * ROW_HEIGHT}px`;
    fill(
      this.window,
      this.rows.slice(start, last + SPARE_ROWS).map((row, offset) => this.drawRow(row, start + offset)),
    );
    const heading = this.rows.slice(0, first).findLast((row) => row.mark === "heading");
    const pins = heading && this.rows[first]?.mark !== "heading";
    fill(this.pinned, [pins && this.drawRow(heading, this.rows.indexOf(heading))]);
    this.pinned.firstElementChild?.removeAttribute("id");
    this.element.setAttribute("aria-activedescendant", this.cursor < 0 ? "" : `${this.id}-${this.cursor}`);
  }

  matches = (row: Row): boolean => this.query !== "" && row.text.toLowerCase().includes(this.query);

  private drawRow(row: Row, index: number): HTMLElement {
    const { row: selected, marked } = this.model.selection;
    const classes = [
      "cl-row",
      STYLES.has(row.mark) && `cl-${row.mark}`,
      marked.has(row) && "cl-marked",
      index === this.cursor && "cl-cursor",
      this.matches(row) && "cl-match",
    ];
    const attributes = {
      id: `${this.id}-${index}`,
      class: classes.filter(Boolean).join(" "),
      role: "option",
      "aria-selected": row === selected,
      "data-index": index,
    };
    return h(
      "div",
      attributes,
      row.mark !== "heading" && h("span", "cl-gutter", row.gutter),
      h("span", "cl-text", ...coloured(row.text.slice(0, LONGEST_ROW), row.colours)),
      row.detail && h("span", "cl-row-detail", row.detail),
      this.badge(row),
    );
  }

  private visibleRange(): [number, number] {
    const { scrollTop, clientHeight } = this.element;
    return [Math.ceil(scrollTop / ROW_HEIGHT), Math.floor((scrollTop + clientHeight) / ROW_HEIGHT)];
  }

  private onScroll(): void {
    if (this.element.clientHeight) this.scrollTop = this.element.scrollTop;
    this.draw();
  }

  /** An element forgets its scroll position when it is hidden or moved. */
  private onResize(): void {
    if (!this.element.clientHeight) return;
    this.element.scrollTop = this.scrollTop;
    this.element.style.setProperty("--cl-viewport", `${this.element.clientWidth}px`);
    this.draw();
  }

  private onClick(event: MouseEvent): void {
    if (getSelection()?.isCollapsed === false && this.element.contains(getSelection()?.anchorNode ?? null)) return;
    const index = (event.target as Element).closest<HTMLElement>(".cl-row")?.dataset.index;
    if (index !== undefined) this.moveTo(Number(index));
  }

  private onKey(event: KeyboardEvent): void {
    const [first, last] = this.visibleRange();
    const from = this.cursor < 0 ? first - 1 : this.cursor;
    const page = last - first;
    const targets = { ArrowDown: from + 1, ArrowUp: from - 1, PageDown: from + page, PageUp: from - page };
    const target = new Map(Object.entries({ ...targets, Home: 0, End: Infinity, Enter: from })).get(event.key);
    if (target === undefined) return;
    event.preventDefault();
    this.moveTo(Math.max(Math.min(target, this.rows.length - 1), 0));
  }

  private moveTo(index: number): void {
    const row = this.rows[index];
    if (!row) return;
    this.reveal((this.cursor = index));
    this.choose(row);
    this.draw();
  }
}
