// The deep-zoom image, and canvases over it that are drawn in level-0 pixels.
// Tissue loses its colour under whatever is drawn on `greying`, since eosin would pass for a high score.

import { $, element, report } from "./page.js";

const POWERS = [2, 5, 10, 20, 40];
const MPP_AT_1X = 10;
const MAX_BAR_PX = 140;

export class Stage {
  // `draw` gets the canvas's context and the view; `click` and `hover` get a point on the slide.
  constructor({ draw, click, hover }) {
    this.draw = draw;
    this.viewer = OpenSeadragon({
      element: $("slide"),
      drawer: "canvas",
      showNavigationControl: false,
      showNavigator: true,
      navigatorPosition: "TOP_RIGHT",
      navigatorSizeRatio: 0.16,
      navigatorOpacity: 1,
      navigatorAutoFade: false,
      navigatorBackground: "#fff",
      navigatorDisplayRegionColor: "#1c2530",
      animationTime: 0.35,
      zoomPerScroll: 1.4,
      minZoomImageRatio: 0.5,
      imageLoaderLimit: 4,
      timeout: 600_000, // a slide without a pyramid is read whole for its first view
      gestureSettingsMouse: { clickToZoom: false, dblClickToZoom: true },
    });
    this.canvases = ["overlay greying", "overlay"].map((className) => element("canvas", { className }));
    this.viewer.canvas.append(...this.canvases);
    for (const name of ["update-viewport", "animation-finish"]) this.viewer.addHandler(name, () => this.redraw());
    this.viewer.addHandler("tile-load-failed", () => report(new Error("A part of this slide could not be read.")));
    this.viewer.addHandler("canvas-click", (event) => event.quick && this.image && click(this.pointAt(event.position)));
    // The canvases follow neither a turn nor a flip.
    this.viewer.addHandler("canvas-key", (event) => {
      event.preventDefaultAction = ["KeyR", "KeyF"].includes(event.originalEvent.code);
    });
    $("slide").onpointermove = (event) => {
      const corner = $("slide").getBoundingClientRect();
      if (this.image) hover(this.pointAt(new OpenSeadragon.Point(event.clientX - corner.x, event.clientY - corner.y)));
    };
    $("slide").onpointerleave = () => hover(null);
    $("zooms").append(
      element("button", { onclick: () => this.viewer.viewport.goHome() }, "Fit"),
      ...POWERS.map((power) => element("button", { onclick: () => this.zoomTo(power) }, `${power}×`)),
    );
  }

  get image() {
    return this.viewer.world.getItemAt(0);
  }

  open(address, slide) {
    const maxLevel = Math.ceil(Math.log2(Math.max(slide.width_px, slide.height_px)));
    this.mpp = slide.slide_mpp;
    this.viewer.viewport.maxZoomPixelRatio = Math.max(4, (2 * POWERS.at(-1) * this.mpp) / MPP_AT_1X);
    this.viewer.open({
      width: slide.width_px,
      height: slide.height_px,
      tileSize: slide.piece_px,
      minLevel: Math.min(maxLevel, Math.log2(slide.piece_px)),
      maxLevel,
      getTileUrl: (level, column, row) => `${address}/image/${maxLevel - level}/${column}/${row}`,
    });
  }

  close() {
    this.viewer.close();
    this.redraw();
  }

  pointAt(position) {
    return this.image.viewerElementToImageCoordinates(position);
  }

  zoomTo(power) {
    if (!this.image) return;
    this.viewer.viewport.zoomTo(this.image.imageToViewportZoom((power * this.mpp) / MPP_AT_1X));
  }

  redraw() {
    const { clientWidth: width, clientHeight: height } = $("slide");
    const size = { width: width * devicePixelRatio, height: height * devicePixelRatio };
    const [greying, context] = this.canvases.map((canvas) => Object.assign(canvas, size).getContext("2d")); // now blank
    $("scale").hidden = !this.image;
    if (!this.image) return;
    const corner = this.pointAt(new OpenSeadragon.Point(0, 0));
    const scale = width / (this.pointAt(new OpenSeadragon.Point(width, 0)).x - corner.x);
    const transform = new DOMMatrix().scale(scale * devicePixelRatio).translate(-corner.x, -corner.y);
    for (const each of [greying, context]) each.setTransform(transform);
    this.draw(context, {
      greying,
      scale,
      mpp: this.mpp / scale,
      box: [corner.x, corner.y, width / scale, height / scale],
    });
    drawScaleBar(this.mpp / scale);
  }
}

function drawScaleBar(mpp) {
  const decade = 10 ** Math.floor(Math.log10(MAX_BAR_PX * mpp));
  const lengthUm = decade * [5, 2, 1].find((factor) => factor * decade <= MAX_BAR_PX * mpp * 1.001);
  const [bar, text] = $("scale").children;
  const power = Number((MPP_AT_1X / mpp).toPrecision(2));
  bar.style.width = `${lengthUm / mpp}px`;
  text.textContent = `${lengthUm >= 1000 ? `${lengthUm / 1000} mm` : `${lengthUm} µm`} · ${power}×`;
}
