/** An SVG that pans and zooms: by dragging, by Ctrl and the wheel, and by the arrow, plus and minus keys. */

import { svg } from "../dom";
import { type Rectangle } from "./layout";

type Size = Pick<Rectangle, "width" | "height">;

const MARGIN = 12;
const SMALLEST_LEGIBLE = 0.75;
const PANS = new Map(Object.entries({ ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] }));

export class Viewport {
  readonly content = svg("g");
  readonly element = svg(
    "svg",
    {
      tabindex: 0,
      "aria-label": "A picture of the graph",
      onpointermove: (event: PointerEvent) => this.onDrag(event),
      onwheel: (event: WheelEvent) => this.onWheel(event),
      onkeydown: (event: KeyboardEvent) => this.onKey(event),
    },
    this.content,
  );
  private x = 0;
  private y = 0;
  private scale = 1;

  /** The top of the picture, as small as can still be read. */
  start({ width }: Size, first?: Rectangle): void {
    const scale = Math.min(Math.max((this.element.clientWidth - 2 * MARGIN) / width, SMALLEST_LEGIBLE), 1);
    const middle = first && width * scale > this.element.clientWidth ? first.x + first.width / 2 : width / 2;
    this.place(this.element.clientWidth / 2 - middle * scale, MARGIN, scale);
  }

  fit({ width, height }: Size): void {
    const { clientWidth, clientHeight } = this.element;
    const scale = Math.min((clientWidth - 2 * MARGIN) / width, (clientHeight - 2 * MARGIN) / height, 1);
    this.centre({ x: 0, y: 0, width, height }, scale);
  }

  centre({ x, y, width, height }: Rectangle, scale = this.scale): void {
    const { clientWidth, clientHeight } = this.element;
    this.place(clientWidth / 2 - (x + width / 2) * scale, clientHeight / 2 - (y + height / 2) * scale, scale);
  }

  zoom(factor: number, x = this.element.clientWidth / 2, y = this.element.clientHeight / 2): void {
    const change = Math.min(Math.max(this.scale * factor, 0.02), 3) / this.scale;
    this.place(x - (x - this.x) * change, y - (y - this.y) * change, this.scale * change);
  }

  private place(x: number, y: number, scale = this.scale): void {
    [this.x, this.y, this.scale] = [x, y, scale];
    this.content.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
  }

  /** Capturing the pointer keeps the end of a drag from counting as a click on a box. */
  private onDrag({ buttons, pointerId, movementX, movementY }: PointerEvent): void {
    if (buttons !== 1) return;
    if (Math.hypot(movementX, movementY) > 2) this.element.setPointerCapture(pointerId);
    this.place(this.x + movementX, this.y + movementY);
  }

  /** A plain wheel scrolls the notebook until the picture has been clicked. */
  private onWheel(event: WheelEvent): void {
    const zooms = event.ctrlKey || event.metaKey;
    if (!zooms && !this.element.matches(":focus-within")) return;
    event.preventDefault();
    const { left, top } = this.element.getBoundingClientRect();
    if (zooms) this.zoom(Math.exp(-event.deltaY / 300), event.clientX - left, event.clientY - top);
    else this.place(this.x - event.deltaX, this.y - event.deltaY);
  }

  private onKey(event: KeyboardEvent): void {
    const [across, down] = PANS.get(event.key) ?? [];
    if (across !== undefined && down !== undefined) this.place(this.x + across * 40, this.y + down * 40);
    else if (["+", "=", "-"].includes(event.key)) this.zoom(event.key === "-" ? 1 / 1.3 : 1.3);
    else return;
    event.preventDefault();
  }
}
