// The study's outlines and regions.

import { $, element, overlap, pathOf, swatch } from "./page.js";

const OUTLINE_COLOURS = ["#000000", "#009e73", "#f0e442", "#56b4e9", "#e69f00", "#0072b2"];
const REGION_COLOUR = "#00563f";
const TEXT_PX = 12;
const MIN_NAMED_REGION_PX = 44;

export function strokeWithHalo(context, path, colour, scale, widthPx = 2) {
  for (const [strokeStyle, width] of [
    ["#ffffffcc", widthPx + 2],
    [colour, widthPx],
  ]) {
    Object.assign(context, { strokeStyle, lineWidth: width / scale, lineJoin: "round" }).stroke(path);
  }
}

export class Outlines {
  constructor({ slide }) {
    this.outlines = slide.outlines.map(({ name, rings }, number) => ({
      name,
      path: pathOf(rings),
      colour: OUTLINE_COLOURS[number % OUTLINE_COLOURS.length],
    }));
    const entries = this.outlines.map(({ name, colour }) =>
      element("span", { className: "entry" }, swatch(colour), name),
    );
    $("outline-key").replaceChildren(...entries);
    $("show-outlines").disabled = !entries.length;
  }

  draw(context, { scale }) {
    for (const { path, colour } of this.outlines) strokeWithHalo(context, path, colour, scale);
  }
}

export class Regions {
  constructor({ slide, layers }) {
    [this.regions, this.column] = [slide.regions, layers.region_column];
    const key = `${this.regions.length} on this slide${this.column ? `, named by ${this.column}` : ""}`;
    $("region-key").replaceChildren(...(this.regions.length ? [swatch(REGION_COLOUR), key] : []));
    $("show-regions").disabled = !this.regions.length;
  }

  describe({ x, y }) {
    const values = this.regions
      .filter(({ box }) => overlap(box, [x, y, 0, 0]))
      .flatMap((region) => Object.entries(region.values));
    return values.length ? ` Region: ${values.map((pair) => pair.join(" ")).join(", ")}.` : "";
  }

  draw(context, { scale, box: view }) {
    const [shown, path] = [this.regions.filter(({ box }) => overlap(box, view)), new Path2D()];
    for (const { box } of shown) path.rect(...box);
    strokeWithHalo(context, path, REGION_COLOUR, scale, 1.5);
    for (const {
      box: [x, y, width],
      values,
    } of shown) {
      if (!Object.hasOwn(values, this.column) || width * scale < MIN_NAMED_REGION_PX) continue;
      context.save();
      context.transform(1 / scale, 0, 0, 1 / scale, x, y);
      Object.assign(context, { font: `${TEXT_PX}px system-ui, sans-serif`, fillStyle: REGION_COLOUR });
      const room = Math.min(context.measureText(values[this.column]).width, width * scale - 8);
      context.fillRect(0, 0, room + 8, TEXT_PX + 5);
      Object.assign(context, { fillStyle: "white" }).fillText(values[this.column], 4, TEXT_PX + 1, room);
      context.restore();
    }
  }
}
