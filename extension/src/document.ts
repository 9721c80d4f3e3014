/** How to open a report, and to find one's way in it. Its format is generated from the Python that defines it. */

import { XzReadableStream } from "xz-decompress";

import { type Document, FORMAT, MAX_BYTES, type Output, type Place, readDocument, VERSION } from "./generated/document";
import { readComparison as readOne } from "./generated/document";
import { damaged, number, object, optional, ReportError, text } from "./schema";

export * from "./generated/document";
export type Report = Document;

/** The kernel's answer when it is asked for the run before, which it may no longer have. */
export const readComparison = optional(readOne);

export async function openReport({ version, packed }: Output): Promise<Report> {
  checkVersion(version);
  let fields: unknown;
  try {
    fields = JSON.parse(await decompress(packed));
  } catch (error) {
    throw error instanceof ReportError ? error : damaged("its data cannot be read");
  }
  const header = object({ format: text(), version: number })(fields, "the report");
  if (header.format !== FORMAT) throw new ReportError("This is not a Compiler Lab report.");
  checkVersion(header.version);
  return readDocument(fields, "the report");
}

function checkVersion(version: number): void {
  if (version > VERSION) {
    throw new ReportError(
      `This report is in format version ${version}, and this viewer reads up to version ${VERSION}. ` +
        "Upgrade Compiler Lab to open it.",
    );
  }
}

async function decompress(base64: string): Promise<string> {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length).map((_, index) => binary.charCodeAt(index));
  const packed = new ReadableStream({ start: (source) => (source.enqueue(bytes), source.close()) });
  const isGzip = binary.startsWith("\x1f\x8b");
  const reader = (
    isGzip ? packed.pipeThrough(new DecompressionStream("gzip")) : new XzReadableStream(packed)
  ).getReader();
  const decoder = new TextDecoder();
  let json = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    json += decoder.decode(chunk.value, { stream: true });
    if (json.length > MAX_BYTES) {
      await reader.cancel();
      throw new ReportError("This is larger than a report may be, which is 256 MiB.");
    }
  }
  return json;
}

/** The source lines behind some origins, each origin's outermost call first. */
export function placesOf(report: Report, origins: number[]): Place[] {
  return origins.flatMap((origin) => (report.origins[origin]?.stack ?? []).flatMap((at) => report.places[at] ?? []));
}

/** Such as "model.py:14", or "line 3" in the cell itself. */
export function labelOf(report: Report, place: { filename: string; line: number }): string {
  const label = report.files.find((file) => file.name === place.filename)?.label ?? place.filename;
  return label === "Cell" ? `line ${place.line}` : `${label}:${place.line}`;
}
