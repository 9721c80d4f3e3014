/** A pane's search box. Typing stays at a match for as long as it fits, and only Enter moves on. */

import { h } from "../dom";
import { type Row } from "../sheets";

export class Search {
  found?: Row;
  private from?: Row; // Where the search starts: the top of the view, or the match that Enter last went to.
  private query = "";
  private tally = h("span", { class: "cl-muted", role: "status" });
  private input = h("input", {
    type: "search",
    placeholder: "Find (Enter for the next)",
    "aria-label": "Find",
    oninput: () => this.find(0),
    onkeydown: (event: KeyboardEvent) => this.onKey(event),
  });
  readonly element = h("div", { class: "cl-search", hidden: true }, this.input, this.tally);

  constructor(
    private rows: () => Row[],
    private show: (found?: Row) => void,
  ) {}

  matches = (row: Row): boolean => this.query !== "" && row.text.toLowerCase().includes(this.query);

  toggle(from?: Row): void {
    if (!this.element.hidden) return this.close();
    this.from = from;
    this.element.hidden = false;
    this.input.focus();
  }

  /** What was found stays in sight. */
  private close(): void {
    if (this.found?.fold) this.found.fold.open = true;
    this.element.parentElement?.querySelector<HTMLElement>("[tabindex]")?.focus();
    this.element.hidden = true;
    this.input.value = "";
    this.find(0);
  }

  private find(step: -1 | 0 | 1): void {
    this.query = this.input.value.toLowerCase();
    const rows = this.rows();
    const matches = rows.filter(this.matches);
    const start = rows.findIndex((row) => row === (step ? this.found : this.from));
    const before = rows.slice(0, Math.max(start, 0)).filter(this.matches).length;
    const index = (before + step + matches.length) % matches.length;
    this.found = matches[index];
    if (step) this.from = this.found;
    this.tally.textContent = this.found ? `${index + 1} of ${matches.length}` : this.query && "No matches";
    this.show(this.found);
  }

  private onKey({ key, shiftKey }: KeyboardEvent): void {
    if (key === "Enter") this.find(shiftKey ? -1 : 1);
    else if (key === "Escape") this.close();
  }
}
