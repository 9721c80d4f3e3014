/**
 * The live channel to a report in the kernel. It rides on the ipywidget in `notebook/widget.py`.
 *
 * That widget's model is created whether or not its view is shown. It files its channel in a registry on
 * the page, and the JupyterLab renderer, which is another bundle, finds it there by name.
 */

import { Signal } from "./dom";

export interface WidgetModel {
  get(name: string): unknown;
  on(event: string, listener: (message: never) => void): void;
  off(event: string, listener: (message: never) => void): void;
  send(message: unknown): void;
}

interface Reply {
  id: string;
  answer?: unknown;
  error?: string;
}

export const DISCONNECTED = "Disconnected from the kernel. Run the cell again to use this.";

export class Channel {
  readonly changed = new Signal();
  connected = true;
  private waiting = new Map<string, (reply: Reply) => void>();

  constructor(private model: WidgetModel) {
    model.on("change:progress", () => this.changed.emit());
    model.on("msg:custom", (reply: Reply) => this.waiting.get(reply.id)?.(reply));
    model.on("comm_live_update", () => this.disconnect());
    model.on("comm:close", () => this.disconnect());
  }

  get progress(): string {
    return String(this.model.get("progress") ?? "");
  }

  ask(request: string, parameters: object = {}): Promise<unknown> {
    if (!this.connected) return Promise.reject(new Error(DISCONNECTED));
    const id = Math.random().toString(36).slice(2);
    return new Promise((resolve, reject) => {
      this.waiting.set(id, (reply) => {
        this.waiting.delete(id);
        if (reply.error === undefined) resolve(reply.answer);
        else reject(new Error(reply.error));
      });
      try {
        this.model.send({ id, ask: request, with: parameters });
      } catch {
        this.disconnect(); // A widget is not told when its kernel is shut down.
      }
    });
  }

  disconnect(): void {
    this.connected = false;
    for (const [id, settle] of this.waiting) settle({ id, error: DISCONNECTED });
    this.changed.emit();
  }
}

interface Registry {
  channels: Map<string, Channel>;
  added: Signal<string>;
}

export function registry(): Registry {
  const page = globalThis as unknown as Record<symbol, Registry | undefined>;
  return (page[Symbol.for("compiler-lab.channels")] ??= { channels: new Map(), added: new Signal() });
}
