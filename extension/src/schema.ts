/** Readers that check untrusted JSON and fill in what was left out. A reader's result is also its type. */

export type Reader<T> = (value: unknown, where: string) => T;

export class ReportError extends Error {}

export function damaged(problem: string): ReportError {
  return new ReportError(`This report is damaged: ${problem}. Run its cell again.`);
}

function primitive<T>(fallback: T): Reader<T> {
  return (value, where) => {
    if (value === undefined) return fallback;
    if (typeof value !== typeof fallback) throw damaged(`${where} is not a ${typeof fallback}`);
    return value as T;
  };
}

export const text = (fallback = ""): Reader<string> => primitive(fallback);
export const numeric = (fallback = 0): Reader<number> => primitive(fallback);
export const number = numeric();
export const flag = (fallback = false): Reader<boolean> => primitive(fallback);

export function optional<T>(read: Reader<T>): Reader<T | null> {
  return (value, where) => (value === undefined || value === null ? null : read(value, where));
}

export function list<T>(read: Reader<T>): Reader<T[]> {
  return (value = [], where) => {
    if (!Array.isArray(value)) throw damaged(`${where} is not a list`);
    return value.map((item) => read(item, where));
  };
}

export function table<T>(read: Reader<T>): Reader<Map<string, T>> {
  return (value, where) => new Map(Object.entries(fields(value, where)).map(([key, item]) => [key, read(item, where)]));
}

export function object<T>(readers: { [Key in keyof T]: Reader<T[Key]> }): Reader<T> {
  const entries = Object.entries<Reader<unknown>>(readers);
  return (value, where) => {
    const given = fields(value, where);
    const result: Record<string, unknown> = {};
    for (const [key, read] of entries) result[key] = read(given[key], key);
    return result as T;
  };
}

function fields(value: unknown = {}, where: string): Record<string, unknown> {
  if (typeof value !== "object" || value === null || Array.isArray(value)) throw damaged(`${where} is not an object`);
  return value as Record<string, unknown>;
}
