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
  const viewer: Viewer = new Viewer(el, {
    layoutWorkerSource: async () => String(await viewer.channel?.ask("layout")),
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
