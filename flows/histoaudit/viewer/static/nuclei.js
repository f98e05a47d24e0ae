// Nuclei by type. They are found a block of tiles at a time, for what is in view.

import { $, element, get, overlap, pathOf, report, rgb, swatch } from "./page.js";

const MAX_SHOWN_MPP = 2.1; // about 5x; further out, a nucleus is a dot
const MAX_BLOCKS_KEPT = 400;

export class Nuclei {
  constructor({ layers, address, signal, redraw }) {
    Object.assign(this, { source: layers.nuclei, address, signal, redraw, paths: new Map(), wanted: [] });
    const { subject, types, absent } = this.source;
    this.switches = types.map(() => element("input", { type: "checkbox", checked: true, onchange: redraw }));
    this.entries = types.map(({ name, colour }, type) =>
      // Among typed nuclei, "untyped" is listed only once one turns up.
      element("label", { className: "entry", hidden: !type }, this.switches[type], swatch(rgb(colour)), name),
    );
    $("nuclei-key").replaceChildren(...this.entries);
    $("nuclei-subject").textContent = $("export-nuclei").textContent = subject[0].toUpperCase() + subject.slice(1);
    $("show-nuclei").disabled = Boolean(absent);
    this.hide();
  }

  hide() {
    this.wanted = [];
    $("nuclei-key").hidden = true;
    $("nuclei-note").textContent = this.source.absent;
  }

  draw(context, { scale, mpp, box }) {
    const { blocks, types, subject, origin, notice } = this.source;
    const isNear = mpp <= MAX_SHOWN_MPP;
    const shown = isNear ? [...blocks.keys()].filter((block) => overlap(blocks[block], box)) : [];
    const offCentre = ([x, y, width, height]) =>
      Math.hypot(x + width / 2 - box[0] - box[2] / 2, y + height / 2 - box[1] - box[3] / 2);
    this.wanted = shown
      .filter((block) => !this.paths.has(block))
      .sort((a, b) => offCentre(blocks[a]) - offCentre(blocks[b]));
    context.lineWidth = (mpp < 0.4 ? 2 : 1.25) / scale;
    for (const { type, path } of shown.flatMap((block) => this.paths.get(block) ?? [])) {
      if (this.switches[type].checked) Object.assign(context, { strokeStyle: rgb(types[type].colour) }).stroke(path);
    }
    const state = this.wanted.length ? `Finding ${subject}…` : `From ${origin}. ${notice}`;
    $("nuclei-note").textContent = isNear ? state : "Zoom in to 5× to see them.";
    $("nuclei-key").hidden = false;
    if (this.wanted.length) this.loading ??= this.load(this.wanted[0]).catch(report); // after an error, it stays set
  }

  async load(block) {
    const found = await get(`${this.address}/nuclei/${block}`, this.signal);
    if (this.paths.size >= MAX_BLOCKS_KEPT) this.paths.delete(this.paths.keys().next().value);
    this.paths.set(
      block,
      found.map(({ type, rings }) => ({ type, path: pathOf(rings) })),
    );
    for (const { type } of found) this.entries[type].hidden = false;
    this.loading = undefined;
    this.redraw();
  }
}
