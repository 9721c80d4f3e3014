/** The anywidget module. It always opens the channel, and draws the explorer where the extension is absent. */

import { Channel, registry, type WidgetModel } from "../channel";
import { Viewer } from "../viewer";

const nameOf = (model: WidgetModel) => String(model.get("channel"));

function initialize({ model }: { model: WidgetModel }): () => void {
  const { channels, added } = registry();
  const [name, channel] = [nameOf(model), new Channel(model)];
  channels.set(name, channel);
  added.emit(name);
  return () => {
    channel.disconnect();
    channels.delete(name);
  };
}

function render({ model, el }: { model: WidgetModel; el: HTMLElement }): () => void {
  // The widget's own code is sent with every report, so the large parts are fetched when they are needed.
  const script = async (name: string) => String(await viewer.channel?.ask("script", { name }));
  const viewer: Viewer = new Viewer(el, {
    layoutWorkerSource: () => script("layout.js"),
    loadEditor: async () =>
      import(URL.createObjectURL(new Blob([await script("editor.js")], { type: "text/javascript" }))),
  });
  const show = () => void viewer.show(model.get("report"), nameOf(model));
  model.on("change:report", show);
  show();
  return () => {
    model.off("change:report", show);
    viewer.dispose();
  };
}

export default { initialize, render };
