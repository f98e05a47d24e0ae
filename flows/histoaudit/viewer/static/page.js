// Small helpers. Users' text only ever reaches the page as text nodes.

export const $ = (id) => document.getElementById(id);
export const rgb = (colour) => `rgb(${colour.join(" ")})`;
export const percent = (share) => `${Math.round(100 * share)}%`;

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function swatch(colour) {
  const made = element("i", { className: "swatch" });
  made.style.background = colour;
  return made;
}

export async function get(address, signal) {
  const response = await fetch(address, { signal }).catch((error) => {
    throw signal?.aborted ? error : new Error("The viewer has stopped. Start 'histoaudit view' again.");
  });
  if (!response.ok) throw new Error(await response.text());
  const body = await response.json();
  signal?.throwIfAborted();
  return body;
}

// Work for a slide that is no longer shown is aborted, which is no error.
export function report(error) {
  if (error.name === "AbortError") return;
  $("error").textContent = error.message;
  $("error").hidden = false;
}

export const probability = (logit) => 1 / (1 + Math.exp(-logit));

// From 0 to 1, with the model's threshold in the middle, so that a colour always tells the call.
export const heatOf = (score, { threshold }) => probability(score - threshold);

export function colourAt(stops, place) {
  const [from, to] = place < 0.5 ? stops : stops.slice(1);
  const share = 2 * place - (place < 0.5 ? 0 : 1);
  return from.map((level, channel) => Math.round(level + (to[channel] - level) * share));
}

// Rings are flat lists of x, y.
export function pathOf(rings) {
  const path = new Path2D();
  for (const ring of rings) {
    path.moveTo(ring[0], ring[1]);
    for (let i = 2; i < ring.length; i += 2) path.lineTo(ring[i], ring[i + 1]);
    path.closePath();
  }
  return path;
}

// Boxes are [x, y, width, height].
export const overlap = (a, b) => a[0] < b[0] + b[2] && b[0] < a[0] + a[2] && a[1] < b[1] + b[3] && b[1] < a[1] + a[3];
