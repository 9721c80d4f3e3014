/** A pane that shows one sheet: as text that can be searched, and as a picture if its rows form a graph. */

import { type Child, fill, h, icon, iconButton } from "../dom";
import { duration, percent } from "../format";
import { Listing } from "../listing";
import { type Model } from "../model";
import { Picture } from "../picture/picture";
import { placeKey, type Row, type Sheet } from "../sheets";
import { type Pane } from "./pane";

export class CodePane implements Pane {
  readonly body = h("div", "cl-stack");
  readonly tools: Child[];
  protected listing: Listing;
  private picture?: Picture;
  private marks = h("span", "cl-marks");
  private search: HTMLInputElement;

  constructor(
    protected model: Model,
    protected sheet: Sheet,
  ) {
    this.listing = new Listing(model, sheet.title, (row) => badge(model, row));
    this.search = h("input", {
      type: "search",
      class: "cl-search",
      placeholder: "Find (Enter for the next)",
      "aria-label": `Find in ${sheet.title}`,
      hidden: true,
      oninput: () => this.find(1),
      onkeydown: (event: KeyboardEvent) => event.key === "Enter" && this.find(event.shiftKey ? -1 : 1),
    });
    const drawable = sheet.rows.some((row) => row.inputs.length && !row.kernel);
    const draw = iconButton("picture", "Show as a picture", () => this.togglePicture(draw));
    this.tools = [this.marks, drawable && draw, iconButton("search", "Find", () => this.toggleSearch())];
    fill(this.body, [this.search, this.listing.element]);
    this.listing.show(sheet.rows);
    model.selected.connect(() => this.followSelection());
    model.updated.connect(() => this.listing.draw());
    this.followSelection();
  }

  protected followSelection(): void {
    const { marked, source } = this.model.selection;
    const isMarked = (row: Row) => marked.has(row);
    const count = marked.size && this.sheet.rows.filter(isMarked).length;
    const next = h(
      "button",
      {
        type: "button",
        class: "cl-tool",
        title: `${count} marked. Go to the next (with Shift, the previous).`,
        onclick: (event: MouseEvent) => this.listing.seek(isMarked, event.shiftKey ? -1 : 1),
      },
      count.toLocaleString("en"),
      icon("down"),
    );
    fill(this.marks, [count > 0 && next]);
    this.listing.followSelection(source);
  }

  private toggleSearch(): void {
    this.search.hidden = !this.search.hidden;
    this.search.value = "";
    this.find(1);
    this.search.focus();
  }

  private find(direction: 1 | -1): void {
    this.listing.query = this.search.value.toLowerCase();
    if (this.picture?.element.isConnected) this.picture.find(this.listing.matches, direction);
    this.listing.seek(this.listing.matches, direction);
    this.listing.draw();
  }

  private togglePicture(toggle: HTMLElement): void {
    this.picture ??= new Picture(this.model, this.sheet);
    const drawn = this.picture.element.isConnected;
    toggle.setAttribute("aria-pressed", String(!drawn));
    fill(this.body, [this.search, drawn ? this.listing.element : this.picture.element]);
  }
}

/** What stands at the right of a row: a time, a share of the time, or a graph break. */
function badge(model: Model, row: Row): Child {
  if (row.place) {
    if (model.report.breaks.some((stop) => placeKey(stop) === row.place)) {
      return h("span", "cl-badge cl-badge-break", icon("break"), "break");
    }
    const share = model.times.shareOfSource(row);
    return share >= 0.005 && heat(percent(share), share);
  }
  if (row.kernel && row.mark === "heading" && !row.kernel.runs) return h("span", "cl-badge", "not run");
  const opensNode = row.id && model.links.rowsOf(row.segment, row.id)[0] === row;
  const groups = row.mark === "heading" ? (row.kernel?.groups ?? []) : opensNode ? [row.id] : [];
  const time = model.times.ofGroups(row.segment, groups);
  return time && heat(duration(time.microseconds), time.share);
}

function heat(text: string, share: number): HTMLElement {
  const title = `${percent(share)} of the time of all kernels and library calls`;
  return h("span", { class: "cl-badge cl-heat", style: `--cl-share: ${share}`, title }, text);
}
