/** Graphviz, in a worker, so that a large layout never holds up the page. DOT goes in and JSON comes out. */

import { Graphviz } from "@hpcc-js/wasm-graphviz";

const loading = Graphviz.load();

onmessage = async ({ data: dot }: MessageEvent<string>) => {
  try {
    postMessage({ layout: (await loading).layout(dot, "json", "dot") });
  } catch (error) {
    postMessage({ error: String(error) });
  }
};
