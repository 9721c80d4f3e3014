/**
 * A report is sent again as a loop goes on, and when a kernel is edited. The panes hold rows: as the selection,
 * the cursor, or the kernel in the editor. So a row that is in both states of a report stays the same object.
 */

import { type Report } from "./document";
import { groupBy } from "./format";
import { type Row, type Sheet } from "./sheets";

interface State {
  sheets: Sheet[];
  keys: string[];
}

/** A segment's index changes when one is compiled ahead of it. Its key does not. */
export function segmentKeys({ segments }: Report): string[] {
  const seen = new Map<string, number>();
  return segments.map(({ filename, line, name }) => {
    const key = JSON.stringify([filename, line, name]);
    seen.set(key, (seen.get(key) ?? 0) + 1);
    return `${key}${seen.get(key)}`;
  });
}

/** The later sheets, made of the earlier objects wherever they agree. `rows` is a new array only if it differs. */
export function carryOver(before: State, after: State): Sheet[] {
  const keyIn = (state: State) => (row: Row) =>
    `${state.keys[row.segment]} ${row.kernel?.name} ${row.place ?? row.id} ${row.mark} ${row.text}`;
  return after.sheets.map((sheet) => {
    const old = before.sheets.find(({ name }) => name === sheet.name);
    if (!old) return sheet;
    const spare = groupBy(old.rows.toReversed(), keyIn(before));
    const keyOf = keyIn(after);
    const rows = sheet.rows.map((row) => {
      const same = spare.get(keyOf(row))?.pop();
      if (row.fold && same?.fold?.open) row.fold.open = true;
      return same ? Object.assign(same, row) : row;
    });
    const unchanged = rows.length === old.rows.length && rows.every((row, index) => row === old.rows[index]);
    return Object.assign(old, sheet, { rows: unchanged ? old.rows : rows });
  });
}
