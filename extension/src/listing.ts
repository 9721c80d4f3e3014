/** A scrolling list of rows that draws only those in view, so that its length costs nothing. */

import { type Child, coloured, fill, h, patch, Signal } from "./dom";
import { largest } from "./format";
import { type Model } from "./model";
import { opensGroup, type Row } from "./sheets";

const ROW_HEIGHT = 18; // As in style.css.
const SPARE_ROWS = 8;
const CONTEXT_ROWS = 3; // Shown above a row that is scrolled to.
const ENOUGH_IN_VIEW = 3;
const LONGEST_ROW = 2000;
const STYLES = new Set(["added", "removed", "absorbed", "heading", "plain", "gap", "fold"]);
let listings = 0;

const subject = (row: Row): Row => row.standsFor ?? row;

export class Listing {
  readonly element: HTMLElement;
  readonly shown = new Signal(); // It has started afresh with other rows.
  rows: Row[] = [];
  matches: (row: Row) => boolean = () => false; // For a search.
  private id = `cl-listing-${listings++}`;
  private canvas = h("div", "cl-canvas");
  private window = h("div", "cl-window");
  private headings: number[] = [];
  private cursor = -1;
  private pinned = h("div", { class: "cl-pinned", "aria-hidden": true }); // The heading of the rows in view.
  private drawn = new Map<Row, HTMLElement>();
  // The element's own are lost while it is hidden, and reading them makes the browser lay out the page.
  private scrollTop = 0;
  private height = 0;

  constructor(
    private model: Model,
    label: string,
    private badge: (row: Row) => Child = () => null,
    private choose: (row: Row) => void = (row) => model.select(subject(row)),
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
    // A change of theme puts the scroll position back to the top, with no event, and so the drawn rows out of sight.
    const inSight = new IntersectionObserver(([rows]) => rows?.isIntersecting || this.onResize(), {
      root: this.element,
    });
    inSight.observe(this.window);
  }

  show(rows: Row[]): void {
    this.cursor = -1;
    this.scrollTop = 0;
    this.update(rows);
    this.shown.emit();
  }

  /** Other rows, or other badges, with the cursor and the view left where they are. */
  update(rows: Row[]): void {
    const [top, cursor] = [this.visibleRange()[0], this.cursor].map((index) => this.rows[index]);
    const moved = top && this.scrollTop > 0 && rows.includes(top) ? rows.indexOf(top) - this.rows.indexOf(top) : 0;
    if (cursor) this.cursor = rows.indexOf(cursor);
    this.rows = rows;
    this.headings = [...rows.keys()].filter((index) => rows[index]?.mark === "heading");
    const gutter = largest(rows.map((row) => row.gutter?.length ?? 0));
    const width = largest(rows.map((row) => (row.mark === "heading" ? 0 : Math.min(row.text.length, LONGEST_ROW))));
    this.canvas.style.cssText = `height: ${(rows.length + 1) * ROW_HEIGHT}px; --cl-gutter: ${gutter}; --cl-width: ${width}`;
    this.scrollTo(this.scrollTop / ROW_HEIGHT + moved);
    this.redraw();
  }

  isMarked = (row: Row): boolean => this.model.selection.marked.has(subject(row));

  /** Bring the selection into view, unless some of it is there already. */
  followSelection(preferred?: Row): void {
    const { row, marked, foremost = marked } = this.model.selection;
    const isOwn = (next?: Row) => next !== undefined && subject(next) === row;
    const own = isOwn(this.rows[this.cursor]) ? this.cursor : this.rows.findIndex(isOwn);
    const target = own >= 0 ? own : preferred ? this.rows.indexOf(preferred) : -1;
    if (own >= 0) this.cursor = own;
    const isWanted = (next: Row) => foremost.has(subject(next));
    const isWantedCode = (next: Row) => isWanted(next) && next.mark !== "heading" && !opensGroup(next);
    const code = this.rows.filter(isWantedCode);
    if (target >= 0) this.reveal(target);
    else if (!code[0]) this.reveal(this.rows.findIndex(isWanted));
    else if (this.visibleRows.filter(isWantedCode).length < Math.min(code.length, ENOUGH_IN_VIEW)) {
      this.scrollTo(Math.max(this.rows.indexOf(code[0]) - CONTEXT_ROWS, 0));
    }
    this.draw();
  }

  /** Scroll to the next row that passes `test`, going round at the ends. */
  seek(test: (row: Row) => boolean, direction: 1 | -1): void {
    const count = this.rows.length;
    for (let step = 1; step <= count; step++) {
      const row = this.rows[(((this.cursor + step * direction) % count) + count) % count];
      if (row && test(row)) return this.pointAt(row);
    }
  }

  /** Put the cursor on a row, without selecting it. */
  pointAt(row: Row): void {
    this.reveal((this.cursor = this.rows.indexOf(row)));
    this.draw();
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
    const lastTop = this.rows.length - Math.floor(this.height / ROW_HEIGHT); // The canvas has a spare row for this.
    if (index >= 0) this.scrollTop = Math.max(Math.min(index, lastTop), 0) * ROW_HEIGHT;
    this.draw();
    // Setting it makes the browser lay out the page, so that waits until every pane has drawn.
    queueMicrotask(() => (this.element.scrollTop = this.scrollTop));
  }

  /** Rows that were in view already keep their elements, and only change their state. */
  draw(): void {
    const [first, last] = this.visibleRange();
    const start = Math.max(first - SPARE_ROWS, 0);
    const before = this.drawn;
    this.drawn = new Map(
      this.rows.slice(start, last + SPARE_ROWS).map((row) => [row, before.get(row) ?? this.build(row)]),
    );
    const elements = [...this.drawn].map(([row, element], offset) => this.withState(element, row, start + offset));
    const { children } = this.window;
    if (children.length !== elements.length || elements.some((element, at) => element !== children[at])) {
      fill(this.window, elements);
    }
    this.window.style.top = `${start * ROW_HEIGHT}px`;
    const above = this.headings.findLast((index) => index <= first) ?? first;
    const heading = above < first && this.rows[above];
    fill(this.pinned, [heading && this.withState(this.build(heading), heading, above)]);
    this.pinned.firstElementChild?.removeAttribute("id");
    this.element.setAttribute("aria-activedescendant", this.cursor < 0 ? "" : `${this.id}-${this.cursor}`);
  }

  /** For when the badges have changed. */
  redraw(): void {
    for (const [row, element] of this.drawn) patch(element, [...this.build(row).childNodes]);
    this.draw();
  }

  private build(row: Row): HTMLElement {
    return h(
      "div",
      { class: STYLES.has(row.mark) ? `cl-row cl-${row.mark}` : "cl-row", role: "option" },
      row.mark !== "heading" && h("span", "cl-gutter", row.gutter),
      h("span", "cl-text", ...coloured(row.text.slice(0, LONGEST_ROW), row.colours)),
      row.detail && h("span", { class: "cl-row-detail", title: row.detail }, row.detail),
      this.badge(row),
    );
  }

  private withState(element: HTMLElement, row: Row, index: number): HTMLElement {
    const selected = subject(row) === this.model.selection.row && (!row.standsFor || index === this.cursor);
    element.classList.toggle("cl-marked", this.isMarked(row));
    element.classList.toggle("cl-cursor", index === this.cursor);
    element.classList.toggle("cl-match", this.matches(row));
    element.setAttribute("aria-selected", String(selected));
    element.id = `${this.id}-${index}`;
    element.dataset.index = `${index}`;
    return element;
  }

  private visibleRange(): [number, number] {
    return [Math.ceil(this.scrollTop / ROW_HEIGHT), Math.floor((this.scrollTop + this.height) / ROW_HEIGHT)];
  }

  private onScroll(): void {
    const { scrollTop, clientHeight } = this.element;
    if (!clientHeight || scrollTop === this.scrollTop) return;
    this.scrollTop = scrollTop;
    this.draw();
  }

  /** An element forgets its scroll position when it is hidden or moved. A cursor that was in view stays there. */
  private onResize(): void {
    const { clientHeight, clientWidth } = this.element;
    if (!clientHeight) return;
    const [first, last] = this.visibleRange();
    const mayHideCursor = clientHeight < this.height && this.cursor >= first && this.cursor < last;
    this.height = clientHeight;
    this.element.style.setProperty("--cl-viewport", `${clientWidth}px`);
    this.scrollTo(this.scrollTop / ROW_HEIGHT);
    if (mayHideCursor) this.reveal(this.cursor);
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
