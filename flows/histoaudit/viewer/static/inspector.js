// The tile that was clicked, and its saliency.

import { strokeWithHalo } from "./annotations.js";
import { $, element, get, report } from "./page.js";

export class Inspector {
  constructor({ audit, slide, layers, address, signal, redraw }, heatmap, regions) {
    Object.assign(this, { audit, slide, layers, address, signal, redraw, heatmap, regions });
    $("explained").replaceChildren(
      element("option", { value: 0 }, audit.negative),
      element("option", { value: 1 }, audit.positive),
    );
    $("explained").onchange = () => this.explain().catch(report);
    $("tile-caption").textContent = audit.normalised
      ? "As the model saw it, with its stain normalised"
      : "As the model saw it";
    $("tile-facts").textContent = "Click a tile to see what the model looked at.";
    $("tile-panels").hidden = true;
  }

  describe(point) {
    const [tile, [left, top]] = [this.heatmap.tileAt(point), this.heatmap.cornerAt(point)];
    const why = this.slide.rejected.find(([x, y]) => x === left && y === top)?.[2] ?? "background, or the slide's edge";
    return (
      (tile === undefined ? `No tile here: ${why.toLowerCase()}.` : this.heatmap.describe(tile)) +
      this.regions.describe(point)
    );
  }

  // A new click ends the work on the last one.
  restart() {
    this.work?.abort();
    this.work = new AbortController();
    $("tile-saliency").removeAttribute("src");
    $("tile-note").textContent = "Computing saliency…";
    return AbortSignal.any([this.signal, this.work.signal]);
  }

  async select(point) {
    const signal = this.restart();
    this.tile = this.heatmap.tileAt(point);
    $("tile-facts").textContent = this.describe(point);
    $("tile-panels").hidden = this.tile === undefined;
    this.redraw();
    if (this.tile === undefined) return;
    $("tile-image").removeAttribute("src");
    $("tile-panels").scrollIntoView({ block: "nearest" });
    const score = await this.heatmap.scoreOf(this.tile);
    signal.throwIfAborted();
    $("tile-facts").textContent = this.describe(point);
    $("explained").value = Number(score >= this.audit.threshold);
    await this.explain();
  }

  async explain() {
    if (this.layers.no_saliency) {
      $("tile-panels").hidden = true;
      $("tile-facts").textContent += ` ${this.layers.no_saliency}`;
      return;
    }
    const address = `${this.address}/tiles/${this.tile}/saliency/${$("explained").value}`;
    const { tile, saliency, flat } = await get(address, this.restart());
    $("tile-image").src = tile;
    $("tile-saliency").src = saliency;
    const which = this.layers.models > 1 ? ` of the first of the ${this.layers.models} models` : "";
    $("tile-note").textContent = flat
      ? `The saliency${which} is flat: nothing here counts for this class.`
      : `Yellow is the saliency${which}, by ${this.audit.saliency}. It can mislead, so it decides no verdict.`;
  }

  draw(context, { scale }) {
    if (this.tile === undefined) return;
    const [path, side] = [new Path2D(), this.slide.side_level0_px];
    path.rect(...this.slide.tiles[this.tile], side, side);
    strokeWithHalo(context, path, "#1c2530", scale, 4);
  }
}
