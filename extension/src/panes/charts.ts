/** The two charts under the table of times: a roofline, and memory over the run. */

import { type Child, svg } from "../dom";
import { largest, size, sum } from "../format";
import { type Model } from "../model";
import { paragraph, section } from "./pane";

const [WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN] = [340, 170, 52, 30, 10];

type Scale = (value: number) => number;

/** Each kernel's arithmetic rate against its operations per byte, under the roofs that bandwidth and arithmetic set. */
export function roofline({ times, report }: Model): Child {
  const { peak_bandwidth: peak, peak_arithmetic: ceiling, arithmetic_type: type } = report.timing;
  const points = times.costs.flatMap(({ name, steps, share }) => {
    const total = (field: "flops" | "bytes" | "median_us") => sum(steps.map((step) => step[field]));
    const [intensity, rate] = [total("flops") / total("bytes"), (total("flops") / total("median_us")) * 1e6];
    const isKernel = steps[0]?.kind === "kernel";
    return intensity > 0 && Number.isFinite(intensity * rate) ? [{ name, share, intensity, rate, isKernel }] : [];
  });
  if (!points.length || !(peak > 0)) return null;
  const across = decades([...points.map((point) => point.intensity), ...(ceiling > 0 ? [ceiling / peak] : [])]);
  const [least = 1, most = 1] = [across[0], across.at(-1)];
  const roofs = points
    .filter((point) => point.isKernel)
    .map((point) => Math.min(point.intensity * peak, ceiling || Infinity));
  const up = decades([...points.map((point) => point.rate), ...roofs, least * peak, ceiling || least * peak]);
  const [x, y] = [logScale(across, LEFT, WIDTH - MARGIN), logScale(up, HEIGHT - BOTTOM, MARGIN)];
  const end = Math.min(most, (ceiling || (up.at(-1) ?? 1)) / peak);
  const flat = ceiling > 0 ? `H${x(most)}` : "";
  const marks = points.map(({ name, share, intensity, rate, isKernel }) =>
    svg(
      "circle",
      { class: isKernel ? "cl-dot" : "cl-dot cl-hollow", cx: x(intensity), cy: y(rate), r: 3 + 5 * Math.sqrt(share) },
      svg("title", {}, `${name}: ${operations(rate)}/s at ${intensity.toPrecision(2)} operations a byte`),
    ),
  );
  const chart = frame(
    "Roofline",
    "operations per byte",
    across.map((value) => [x(value), `${value}`]),
    up.map((value) => [y(value), `${operations(value)}/s`]),
    svg("path", { class: "cl-roof", d: `M${x(least)} ${y(least * peak)}L${x(end)} ${y(end * peak)}${flat}` }),
    ...marks,
  );
  const limits =
    ceiling > 0
      ? `the limit that memory sets, then the speed of a large ${type} product`
      : "the limit that memory sets";
  const key = `Dashes: ${limits}. Dots: kernels. Rings: library calls.`;
  return section("Roofline", chart, paragraph(key, "cl-muted"));
}

/** The bytes that the calling code holds after each launch, for one graph after another. */
export function memoryChart(model: Model): Child {
  const steps = model.report.segments.flatMap(({ graph }, segment) =>
    (graph?.memory ?? []).map((step) => ({ ...step, segment })),
  );
  const peak = largest(steps.map((step) => step.bytes));
  if (steps.length < 2 || !peak) return null;
  const x: Scale = (index) => LEFT + (index / steps.length) * (WIDTH - MARGIN - LEFT);
  const y: Scale = (bytes) => HEIGHT - BOTTOM - (bytes / peak) * (HEIGHT - BOTTOM - MARGIN);
  const outline = steps.map((step, index) => `V${y(step.bytes)}H${x(index + 1)}`).join("");
  const chart = frame(
    `Memory over the run, with a peak of ${size(peak)}`,
    "launches and library calls, in order",
    [0, steps.length].map((index) => [x(index), `${index}`]),
    [0, peak / 2, peak].map((bytes) => [y(bytes), size(bytes)]),
    svg("path", { class: "cl-area", d: `M${x(0)} ${y(0)}${outline}V${y(0)}` }),
  );
  return section("Memory over the run", chart, paragraph("Buffers in use, without the graph's inputs.", "cl-muted"));
}

function frame(
  label: string,
  axis: string,
  across: [number, string][],
  up: [number, string][],
  ...marks: Child[]
): Child {
  return svg(
    "svg",
    { class: "cl-chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label },
    ...up.flatMap(([y, text]) => [
      svg("path", { class: "cl-grid", d: `M${LEFT} ${y}H${WIDTH - MARGIN}` }),
      svg("text", { x: LEFT - 5, y: y + 3, "text-anchor": "end" }, text),
    ]),
    ...across.map(([x, text]) => svg("text", { x, y: HEIGHT - BOTTOM + 13, "text-anchor": "middle" }, text)),
    svg("text", { x: (LEFT + WIDTH) / 2, y: HEIGHT - 3, "text-anchor": "middle" }, axis),
    ...marks,
  );
}

/** The powers of ten that enclose the values. */
function decades(values: number[]): number[] {
  const powers = values.map(Math.log10);
  const first = Math.floor(powers.reduce((a, b) => Math.min(a, b)));
  const last = Math.floor(powers.reduce((a, b) => Math.max(a, b))) + 1;
  return Array.from({ length: last - first + 1 }, (_, index) => Number(`1e${first + index}`));
}

function logScale(ticks: number[], from: number, to: number): Scale {
  const [least = 1, most = 10] = [ticks[0], ticks.at(-1)];
  return (value) => from + (Math.log(value / least) / Math.log(most / least)) * (to - from);
}

function operations(count: number): string {
  return size(count).replace(/\.0| ?B$/g, "");
}
