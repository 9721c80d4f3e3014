/** Asks Graphviz where the boxes go. It is given only sizes and numbers, never any of the report's text. */

import { groupBy } from "../format";
import { type Host } from "../model";
import { nodeKey } from "../sheets";
import { type Box, shortName } from "./folding";

export const CHARACTER_WIDTH = 6.7;
const BOX_HEIGHT = 24;
const LARGE = 300; // Above this many boxes, speed matters more than tidy edges.
const POINTS_PER_INCH = 72;

export interface Rectangle {
  x: number;
  y: number;
  width: number;
  height: number;
}

export interface Layout {
  width: number;
  height: number;
  boxes: Rectangle[];
  modules: (Rectangle & { name: string })[];
  edges: string[]; // As SVG paths.
}

interface GraphvizJson {
  bb: string;
  objects?: { name: string; pos?: string; bb?: string }[];
  edges?: { pos?: string }[];
}

export class LayoutEngine {
  private worker: Worker | null = null;
  private source?: Promise<string>;
  private busy = false;

  constructor(private host: Host) {}

  /** A new request abandons one that is still running, whose promise then never settles. */
  async lay(boxes: Box[], labels: string[]): Promise<Layout> {
    const source = await (this.source ??= this.host.layoutWorkerSource());
    if (this.busy) this.worker?.terminate();
    if (this.busy || !this.worker) {
      this.worker = new Worker(URL.createObjectURL(new Blob([source], { type: "text/javascript" })));
    }
    const worker = this.worker;
    const widths = labels.map((label) => Math.ceil(label.length * CHARACTER_WIDTH) + 16);
    const modules = [...new Set(boxes.flatMap((box) => box.inside))];
    this.busy = true;
    const reply = await new Promise<{ layout?: string; error?: string }>((resolve) => {
      worker.onmessage = (event) => resolve(event.data);
      worker.onerror = (event) => resolve({ error: event.message });
      worker.postMessage(toDot(boxes, widths, modules));
    });
    this.busy = false;
    if (!reply.layout) throw new Error(reply.error);
    return fromJson(JSON.parse(reply.layout), widths, modules);
  }
}

function toDot(boxes: Box[], widths: number[], modules: string[]): string {
  const nest = (indices: number[], depth: number): string[] =>
    [...groupBy(indices, (index) => boxes[index]?.inside[depth] ?? "")].flatMap(([module, members]) => {
      if (!module) return members.map((index) => `n${index} [width=${(widths[index] ?? 0) / POINTS_PER_INCH}]`);
      const room = "x".repeat(shortName(module).length + 3); // For the label that we draw ourselves.
      return [`subgraph cluster${modules.indexOf(module)} { label=${room}`, ...nest(members, depth + 1), "}"];
    });
  return [
    `digraph { ranksep=0.28 nodesep=0.2 fontsize=11 fontname=Courier`,
    boxes.length > LARGE ? "nslimit=1 nslimit1=1 mclimit=0.1 splines=line" : "",
    `node [shape=box fixedsize=true label="" height=${BOX_HEIGHT / POINTS_PER_INCH}] edge [arrowhead=none]`,
    ...nest([...boxes.keys()], 0),
    ...edgesOf(boxes),
    "}",
  ].join("\n");
}

function edgesOf(boxes: Box[]): Set<string> {
  const rows = boxes.flatMap((box, index) => box.operations.flatMap(({ rows }) => rows.map((row) => ({ row, index }))));
  const boxOf = new Map(rows.map(({ row, index }) => [nodeKey(row.segment, row.id), index]));
  const edges = new Set<string>();
  for (const { row, index } of rows) {
    for (const input of row.inputs) {
      const from = boxOf.get(nodeKey(row.segment, input));
      if (from !== undefined && from !== index) edges.add(`n${from} -> n${index}`);
    }
  }
  return edges;
}

/** Graphviz measures upwards from the bottom. */
function fromJson({ bb, objects = [], edges = [] }: GraphvizJson, widths: number[], names: string[]): Layout {
  const numbers = (text = "") => text.split(",").map(Number);
  const [, , width = 0, height = 0] = numbers(bb);
  const byName = new Map(objects.map((object) => [object.name, object]));
  const boxes = widths.map((width, index) => {
    const [x = 0, y = 0] = numbers(byName.get(`n${index}`)?.pos);
    return { x: x - width / 2, y: height - y - BOX_HEIGHT / 2, width, height: BOX_HEIGHT };
  });
  const modules = names.map((name, index) => {
    const [left = 0, bottom = 0, right = 0, top = 0] = numbers(byName.get(`cluster${index}`)?.bb);
    return { name, x: left, y: height - top, width: right - left, height: top - bottom };
  });
  const paths = edges.flatMap(({ pos }) => {
    const [start, ...curve] = (pos?.split(" ") ?? []).map(numbers).map(([x, y = 0]) => `${x},${height - y}`);
    return start ? [`M${start}C${curve.join(" ")}`] : [];
  });
  return { width, height, boxes, modules, edges: paths };
}
