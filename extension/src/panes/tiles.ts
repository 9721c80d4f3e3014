/** The picture of a schedule: each operand as a box, and in it the part that one program reads or writes. */

import { type Child, fill, h, svg } from "../dom";
import { plural } from "../format";
import { flag, list, number, object, optional, text } from "../schema";
import { paragraph, section } from "./pane";

const readOperand = object({
  name: text(),
  writes: flag(),
  shape: list(number),
  known: flag(),
  elements: number,
  ranges: list(list(number)),
  grid: list(number),
  boxes: list(list(number)),
});
const readBlocks = object({
  known: flag(),
  computed: number,
  programs: number,
  steps: number,
  grid: list(number),
  boxes: list(list(number)),
  chosen: list(list(number)),
});
const readFootprint = object({
  programs: number,
  operands: list(readOperand),
  partial: flag(),
  blocks: optional(readBlocks),
});

export class TilePicture {
  private slider = h("input", { type: "range", min: 0, value: 0, "aria-label": "Program" });
  private caption = h("span");
  private operands = h("div", "cl-operands");
  private remarks = h("div");
  private fetch?: (number: number) => Promise<unknown>;
  private onCpu = false;
  private state: "idle" | "waiting" | "stale" = "idle";
  readonly element = section("Tiles", h("div", "cl-actions", this.slider, this.caption), this.operands, this.remarks);

  constructor() {
    this.slider.addEventListener("input", () => void this.refresh());
  }

  show(fetch: (number: number) => Promise<unknown>, onCpu: boolean): void {
    [this.fetch, this.onCpu] = [fetch, onCpu];
    void this.refresh();
  }

  rewind(): void {
    this.slider.value = "0";
  }

  /** One request at a time, however fast the slider moves. */
  private async refresh(): Promise<void> {
    if (this.state !== "idle") return void (this.state = "stale");
    this.state = "waiting";
    const number = this.slider.valueAsNumber;
    try {
      this.draw(readFootprint(await this.fetch?.(number), "the tiles"), number);
    } catch (error) {
      fill(this.operands, []);
      fill(this.remarks, [paragraph((error as Error).message, "cl-problem")]);
    }
    const isStale = (this.state as string) === "stale";
    this.state = "idle";
    if (isStale) await this.refresh();
  }

  private draw({ programs, operands, partial, blocks }: ReturnType<typeof readFootprint>, number: number): void {
    Object.assign(this.slider, { max: programs - 1, hidden: programs < 2 });
    const which = `${(Math.min(number, programs - 1) + 1).toLocaleString("en")} of ${programs.toLocaleString("en")}`;
    const onCpu = programs > 1 ? `Turn ${which} of the loops that threads share` : "One thread does all the work.";
    this.caption.textContent = this.onCpu ? onCpu : `Program ${which}`;
    fill(this.operands, [blocks && skipped(blocks), ...operands.map(figure)]);
    fill(this.remarks, [partial && paragraph("Its loops are long, so only their first turns are drawn.", "cl-muted")]);
  }
}

function figure({ name, writes, shape, known, elements, ranges, grid, boxes }: ReturnType<typeof readOperand>): Child {
  const part = ranges.map(([from = 0, to = 0], dim) =>
    to - from === shape[dim] ? ":" : to - from === 1 ? `${from}` : `${from}:${to}`,
  );
  const enclosed = ranges.reduce((count, [from = 0, to = 0]) => count * (to - from), 1);
  const where = part.length ? ` ${elements < enclosed ? "within" : "at"} [${part.join(",\u00a0")}]` : "";
  const what = `${writes ? "Writes" : "Reads"} ${known ? plural(elements, "element") + where : "where the data says"}`;
  const picture = drawing(grid, `${name}: ${what}`, rectangles(boxes, writes));
  return h("div", {}, h("code", {}, name), ` [${shape.join(", ")}]`, picture, h("span", "cl-muted", what));
}

/** A row for each program and a column for each step of its loop. What a mask hides stays empty. */
function skipped({ known, computed, programs, steps, grid, boxes, chosen }: ReturnType<typeof readBlocks>): Child {
  const title = h("strong", {}, "Blocks");
  if (!known) return h("div", "cl-blocks", title, paragraph("The mask's values decide which are skipped.", "cl-muted"));
  const total = programs * steps;
  const what = `It skips ${(total - computed).toLocaleString("en")} of ${plural(total, "block")}.`;
  const picture = drawing(grid, what, [...rectangles(boxes, false), ...rectangles(chosen, true)]);
  const key = `${what} A row is a program, and a column is a step of its loop.`;
  return h("div", "cl-blocks", title, picture, h("span", "cl-muted", key));
}

function drawing([rows = 1, columns = 1]: number[], label: string, shapes: SVGElement[]): SVGElement {
  const frame = { viewBox: `0 0 ${columns} ${rows}`, preserveAspectRatio: "none", height: rows > 1 ? 72 : 12 };
  return svg("svg", { ...frame, role: "img", "aria-label": label }, ...shapes);
}

function rectangles(boxes: number[][], written: boolean): SVGElement[] {
  return boxes.map(([y, x, height, width]) => svg("rect", { x, y, width, height, class: written ? "cl-written" : "" }));
}
