// Each kept tile's score. Those that the audit did not need are fetched in batches, nearest to the view first.

import { $, colourAt, element, get, heatOf, percent, probability, report, rgb } from "./page.js";

const OUT_OF_SCOPE = -2;
const MAX_CANVAS_PX = 8192;

export class Heatmap {
  constructor({ run, audit, slide, layers, address, signal, redraw }) {
    Object.assign(this, { audit, slide, layers, address, signal, redraw, colours: run.colours, centre: [0, 0] });
    this.attentionColours = run.attention_colours;
    $("heat-attention").hidden = $("heat-attention").disabled = !layers.attention;
    if (!layers.attention && $("heat-kind").value === "attention") $("heat-kind").value = "score";
    this.waiting = new Set(layers.batches.keys());
    this.requests = new Map();
    this.numbers = new Map(slide.tiles.map((corner, tile) => [String(corner), tile]));
    this.cell = 4 * Math.max(slide.columns, slide.rows) <= MAX_CANVAS_PX ? 4 : 1;
    this.cells = element("canvas", { width: slide.columns * this.cell, height: slide.rows * this.cell });
    this.repaint();
  }

  cornerAt({ x, y }) {
    return [x, y].map((value) => Math.floor(value / this.slide.side_level0_px) * this.slide.side_level0_px);
  }

  tileAt(point) {
    // Tiles from feature files need not lie on the grid.
    const side = this.slide.side_level0_px;
    const holds = ([x, y]) => x <= point.x && point.x < x + side && y <= point.y && point.y < y + side;
    const tile = this.numbers.get(String(this.cornerAt(point))) ?? this.slide.tiles.findIndex(holds);
    return tile < 0 ? undefined : tile;
  }

  describe(tile) {
    const [{ positive, negative, within }, score, label] = [
      this.audit,
      this.layers.scores[tile],
      this.layers.labels[tile],
    ];
    const truth =
      label === OUT_OF_SCOPE ? `not inside ${within}` : label < 0 ? "no label" : `label ${label ? positive : negative}`;
    if (score === null) return `Not scored${this.waiting.size ? " yet" : ""}; ${truth}.`;
    const attention = this.layers.attention?.[tile] ?? null;
    const weight = attention === null ? "" : `; attention ${percent(attention)} of the highest`;
    const call = score >= this.audit.threshold ? positive : negative;
    return `Called ${call} (score ${probability(score).toFixed(2)})${weight}; ${truth}.`;
  }

  async scoreOf(tile) {
    if (this.layers.scores[tile] === null && this.waiting.size)
      await this.fetch(this.layers.batches.findIndex((batch) => batch.includes(tile)));
    return this.layers.scores[tile];
  }

  repaint() {
    const { audit, layers, colours } = this;
    const kind = $("heat-kind").value;
    this.cells.getContext("2d").reset();
    this.paint(this.slide.tiles.keys());
    const [low, high] = [audit.negative, audit.positive];
    const halves = [`${rgb(colours[0])} 50%`, `${rgb(colours[2])} 50%`];
    const [stops, ...ends] = {
      score: [colours.map(rgb), `0: ${low}`, `1: ${high}`],
      label: [halves, low, high],
      wrong: [halves, `Wrongly ${low}`, `Wrongly ${high}`],
      attention: [this.attentionColours.map(rgb), "None", "The slide's highest"],
    }[kind];
    $("ramp").style.background = `linear-gradient(90deg, ${stops})`;
    [$("ramp-negative").textContent, $("ramp-positive").textContent] = ends;
    $("ramp-threshold").textContent = kind === "score" ? Number(probability(audit.threshold).toPrecision(3)) : "";
    const alone = audit.of_bags && audit.trained_here ? "A tile's score is what it would get alone." : "";
    const caveat = kind === "attention" ? "Attention is never evidence of what a model reads." : layers.no_model || alone;
    const models = layers.models > 1 ? `The median of ${layers.models} models` : "By a model";
    const scope = layers.labels.includes(OUT_OF_SCOPE)
      ? ` Tiles not inside ${audit.within} lie outside the task, and are drawn small.`
      : "";
    const saw = layers.saw_patient ? "learned from" : audit.trained_here ? "never saw" : "is not known to have seen";
    $("heat-note").textContent = `${models} that ${saw} this patient.${scope} ${caveat}`.trim();
    this.showProgress();
  }

  paint(tiles) {
    const context = this.cells.getContext("2d");
    const [kind, perPixel] = [$("heat-kind").value, this.cell / this.slide.side_level0_px];
    for (const tile of tiles) {
      const [score, label] = [this.layers.scores[tile], this.layers.labels[tile]];
      const isWrong = label >= 0 && score !== null && Number(score >= this.audit.threshold) !== label;
      const attention = this.layers.attention?.[tile] ?? null;
      const value = {
        score: score === null ? null : heatOf(score, this.audit),
        attention,
        label: label >= 0 ? label : null,
        wrong: isWrong ? 1 - label : null,
      }[kind];
      if (value === null) continue;
      const [x, y] = this.slide.tiles[tile].map((position) => Math.round(position * perPixel));
      const inset = label === OUT_OF_SCOPE ? this.cell / 4 : 0;
      context.fillStyle = rgb(colourAt(kind === "attention" ? this.attentionColours : this.colours, value));
      context.fillRect(x + inset, y + inset, this.cell - 2 * inset, this.cell - 2 * inset);
    }
  }

  draw(context, { box, greying }) {
    const side = this.slide.side_level0_px;
    this.centre = [box[0] + box[2] / 2, box[1] + box[3] / 2];
    const opacity = Number($("opacity").value);
    for (const [each, globalAlpha] of [
      [greying, Math.min(1, 2 * opacity)],
      [context, opacity],
    ]) {
      Object.assign(each, { imageSmoothingEnabled: false, globalAlpha });
      each.drawImage(this.cells, 0, 0, this.slide.columns * side, this.slide.rows * side);
      each.globalAlpha = 1;
    }
    this.filling ??= this.fill().catch(report);
  }

  async fill() {
    const distance = (batch) => {
      const tiles = this.layers.batches[batch];
      const [x, y] = this.slide.tiles[tiles[tiles.length >> 1]];
      return Math.hypot(x - this.centre[0], y - this.centre[1]);
    };
    while (this.waiting.size) await this.fetch([...this.waiting].reduce((a, b) => (distance(b) < distance(a) ? b : a)));
  }

  fetch(batch) {
    const arrive = (scores) => {
      const tiles = this.layers.batches[batch];
      tiles.forEach((tile, place) => (this.layers.scores[tile] = scores[place]));
      this.waiting.delete(batch);
      this.paint(tiles);
      this.showProgress();
      this.redraw();
    };
    if (!this.requests.has(batch))
      this.requests.set(batch, get(`${this.address}/batches/${batch}`, this.signal).then(arrive));
    return this.requests.get(batch);
  }

  showProgress() {
    const { scores } = this.layers;
    const done = scores.filter((score) => score !== null).length;
    $("heat-progress").textContent = this.waiting.size
      ? `Scoring: ${done} of ${scores.length} tiles…`
      : `${done < scores.length ? `${done} of` : "All"} ${scores.length} tiles are scored.`;
  }
}
