/** Figures as people read them, and helpers for tallying them. */

export function plural(count: number, noun: string): string {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

export function duration(microseconds: number): string {
  return scaled(microseconds, ["µs", "ms", "s"]);
}

export function size(bytes: number): string {
  return bytes < 1000 ? `${Math.round(bytes)} B` : scaled(bytes, ["B", "kB", "MB", "GB", "TB"]);
}

export function percent(share: number): string {
  return share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`;
}

function scaled(value: number, units: string[]): string {
  const power = Math.min(Math.max(Math.floor(Math.log10(value) / 3), 0), units.length - 1) || 0;
  const figure = value / 1000 ** power;
  return `${figure.toFixed(figure < 100 ? 1 : 0)} ${units[power]}`;
}

export function sum(values: Iterable<number>): number {
  let total = 0;
  for (const value of values) total += value;
  return total;
}

export function largest(values: Iterable<number>): number {
  let most = 0;
  for (const value of values) most = Math.max(most, value);
  return most;
}

/** An item may have one key, several or none. */
export function groupBy<T, Key extends string | number>(
  items: Iterable<T>,
  keysOf: (item: T) => Key | Key[],
): Map<Key, T[]> {
  const groups = new Map<Key, T[]>();
  const add = (key: Key, item: T) => {
    const group = groups.get(key);
    if (!group) groups.set(key, [item]);
    else if (group.at(-1) !== item) group.push(item);
  };
  for (const item of items) {
    const keys = keysOf(item);
    if (typeof keys !== "object") add(keys, item);
    else for (const key of keys) add(key, item);
  }
  return groups;
}
