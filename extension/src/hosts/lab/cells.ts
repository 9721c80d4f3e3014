/** A report's source in the notebook's cells: where its lines stand, and editing them. */

import { type Cell, CodeCell } from "@jupyterlab/cells";
import { Notebook } from "@jupyterlab/notebook";

import { type Fix, type SourceFile, type SourceLine } from "../../document";

const MAGIC = /^\s*%%/;

/** Whether the report's line is in the text, that many lines further down. */
export function isAt({ number, text }: SourceLine, lines: string[], offset: number): boolean {
  return lines[number + offset - 1]?.trim() === text.trim();
}

/** How far down the editor the compiled lines stand. IPython takes off leading blank lines, and magics such as %%time. */
export function offsetOf(file: SourceFile, lines: string[]): number {
  const offsets = Array.from({ length: Math.abs(lines.length - file.lines.length) + 1 }, (_, offset) => offset);
  const agreeing = offsets.map((offset) => file.lines.filter((line) => isAt(line, lines, offset)).length);
  return agreeing.indexOf(Math.max(...agreeing));
}

/** Edits the report's own cell, or the earlier one that holds the file. It gives a sentence on what was done. */
export async function applyFixes(own: CodeCell | null, file: SourceFile, fixes: Fix[]): Promise<string> {
  const isOwn = file.label === "Cell";
  const cells = own?.parent instanceof Notebook ? own.parent.widgets : [];
  const found = (isOwn ? [own] : cells).flatMap((cell) => {
    const places = cell instanceof CodeCell && placesOf(file, linesOf(cell), isOwn);
    return cell && places ? { cell, places } : [];
  });
  const [first] = found;
  if (found.length > 1) throw new Error("Nothing was edited, since several cells hold this code.");
  if (!first) {
    const which = isOwn
      ? "The cell has changed since this run. Run it"
      : "That code has changed. Run its cell and this";
    throw new Error(`Nothing was edited. ${which} again first.`);
  }
  const { cell, places } = first;
  if (cell.model.getMetadata("editable") === false) throw new Error("Nothing was edited, since the cell is read-only.");
  edit(cell, places, file, fixes);
  const where = isOwn
    ? "Run the cell again"
    : `Run cell ${cells.indexOf(cell) + 1}, which it edited, and then this one`;
  return `Applied. ${where} to see what it does. Ctrl+Z in that cell takes it back.`;
}

function linesOf(cell: Cell): string[] {
  return cell.model.sharedModel.source.split("\n");
}

/** The index in `lines` of each of the file's lines, by its number. Null unless they are all there, unchanged. */
function placesOf(file: SourceFile, lines: string[], isWhole: boolean): Map<number, number> | null {
  const offset = offsetOf(file, lines);
  const places = new Map<number, number>();
  const indents = new Set<number>(); // IPython takes off an indent that all the code shares.
  for (const { number, text } of file.lines) {
    // `%%time` is run first even where it stands second.
    const index = MAGIC.test(text) ? lines.findIndex((line) => line.trim() === text.trim()) : number + offset - 1;
    const line = lines[index] ?? "";
    if (line.trim() !== text.trim()) return null;
    if (text.trim() && !MAGIC.test(text)) indents.add(line.search(/\S/) - text.search(/\S/));
    places.set(number, index);
  }
  const known = new Set(places.values());
  const hasMore = lines.some((line, index) => !known.has(index) && line.trim() && !MAGIC.test(line));
  return indents.size > 1 || (isWhole && hasMore) ? null : places;
}

function edit(cell: Cell, places: Map<number, number>, file: SourceFile, fixes: Fix[]): void {
  const { sharedModel } = cell.model;
  const lines = linesOf(cell);
  const startOf = (index: number) => lines.slice(0, index).join("\n").length + Math.min(index, 1);
  const changes = fixes.map(({ line, before, after }) => {
    const old = before.split("\n");
    const shown = old.map((_, at) => file.lines.find(({ number }) => number === line + at)?.text);
    const index = places.get(line);
    if (index === undefined || shown.join("\n") !== before) throw new Error("This edit does not fit the cell's code.");
    const first = lines[index] ?? "";
    const indent = first.slice(0, Math.max(first.search(/\S/) - before.search(/\S/), 0));
    const insert = after.replace(/^(?=.)/gm, indent);
    return { from: startOf(index), to: startOf(index + old.length) - 1, insert };
  });
  const undo = (sharedModel as { undoManager?: { stopCapturing(): void } | null }).undoManager;
  undo?.stopCapturing(); // What is typed just before or after is a step of its own.
  sharedModel.transact(() => {
    for (const { from, to, insert } of changes.toSorted((a, b) => b.from - a.from)) {
      sharedModel.updateSource(from, to, insert);
    }
  });
  undo?.stopCapturing();
}
