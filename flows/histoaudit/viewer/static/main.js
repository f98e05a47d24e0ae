// Ties the choice of audit and slide to the layers. The address's hash holds both numbers.

import { Outlines, Regions } from "./annotations.js";
import { Heatmap } from "./heatmap.js";
import { Inspector } from "./inspector.js";
import { Nuclei } from "./nuclei.js";
import { $, element, get, percent, report } from "./page.js";
import { SlideList, fileName, labelOf } from "./slide_list.js";
import { Stage } from "./stage.js";

const LAYER_KEYS = { h: "heatmap", o: "outlines", r: "regions", n: "nuclei" }; // in drawing order

const run = await get("run");
const list = new SlideList(run, (slide) => choose({ slide }));
const stage = new Stage({ draw, click: (point) => shown?.inspector.select(point).catch(report), hover });
const redraw = () => stage.redraw();
const chosen = {};
const loaded = {}; // what a change of slide alone, or of audit alone, can keep
let shown;
let work = new AbortController();

function draw(context, view) {
  if (!shown) return;
  for (const name of Object.values(LAYER_KEYS)) {
    const { checked, disabled } = $(`show-${name}`);
    if (checked && !disabled) shown[name].draw(context, view);
    else shown[name].hide?.();
  }
  shown.inspector.draw(context, view);
}

function hover(point) {
  $("hover").hidden = !(point && shown);
  if (point && shown) $("hover").textContent = shown.inspector.describe(point);
}

function choose(change) {
  Object.assign(chosen, change);
  history.replaceState(null, "", `#${chosen.audit}/${chosen.slide}`);
  work.abort();
  work = new AbortController();
  shown = undefined;
  clear();
  load({ ...chosen }, work.signal).catch(report);
}

// Nothing of the last slide or audit may stay beside the next, even if that one fails to load.
function clear() {
  for (const id of ["error", "seen", "hover", "tile-panels"]) $(id).hidden = true;
  for (const id of ["slide-facts", "heat-note", "heat-progress", "nuclei-note", "tile-facts"]) $(id).textContent = "";
  for (const id of ["export-heatmap", "export-nuclei"]) $(id).removeAttribute("href");
  if (loaded.slideNumber !== chosen.slide) {
    loaded.slideNumber = undefined;
    stage.close();
  }
  redraw();
}

async function load({ audit: auditNumber, slide: slideNumber }, signal) {
  const audit = run.audits[auditNumber];
  showAudit(audit);
  if (loaded.auditNumber !== auditNumber) {
    Object.assign(loaded, { summaries: await get(`audits/${auditNumber}`, signal), auditNumber });
    list.fill(audit, loaded.summaries);
  }
  list.mark(slideNumber);
  showSlide(run.slides[slideNumber], loaded.summaries[slideNumber], audit);
  const address = `audits/${auditNumber}/slides/${slideNumber}`;
  const isOpen = loaded.slideNumber === slideNumber;
  if (!isOpen || loaded.tiling !== audit.tiling)
    Object.assign(loaded, { slide: await get(`${address}/slide`, signal), slideNumber, tiling: audit.tiling });
  if (!isOpen) stage.open(`${address}/slide`, loaded.slide);
  const layers = await get(address, signal);
  const scene = { run, audit, slide: loaded.slide, layers, address, signal, redraw };
  const [heatmap, regions] = [new Heatmap(scene), new Regions(scene)];
  const inspector = new Inspector(scene, heatmap, regions);
  shown = { heatmap, regions, inspector, outlines: new Outlines(scene), nuclei: new Nuclei(scene) };
  $("seen").hidden = !layers.saw_patient;
  Object.assign($("export-heatmap"), { href: `${address}/heatmap.geojson`, download: layers.heatmap_file });
  if (!layers.nuclei.absent)
    Object.assign($("export-nuclei"), { href: `${address}/nuclei.geojson`, download: layers.nuclei.file });
  redraw();
}

function showAudit(audit) {
  const options = (names, selected) =>
    [...new Set(names)].map((name) => new Option(name, name, false, name === selected));
  $("task").replaceChildren(
    ...options(
      run.audits.map(({ task }) => task),
      audit.task,
    ),
  );
  $("model").replaceChildren(
    ...options(
      run.audits.filter(({ task }) => task === audit.task).map(({ model }) => model),
      audit.model,
    ),
  );
  $("verdict").className = audit.verdict;
  $("verdict-word").textContent = audit.word;
  $("verdict-reason").textContent = audit.reason;
  $("verdict-meaning").textContent = audit.meaning;
  $("verdict-auroc").textContent = `Checks on ${audit.patients} patients${audit.auroc && `; AUROC ${audit.auroc}`}`;
  const checks = audit.checks.map(({ question, subject, outcome, detail }) =>
    element(
      "li",
      { className: outcome, title: detail },
      element("b", {}, outcome.replace("_", " ")),
      `${question} `,
      element("span", { className: "aside" }, subject),
    ),
  );
  $("checks").replaceChildren(...checks);
}

function showSlide({ slide, patient, cohort }, summary, audit) {
  Object.assign($("slide-name"), { textContent: fileName(slide), title: slide });
  const wrong = summary.untested ? [] : [`${percent(summary.wrong_share)} of labelled tiles called wrongly`];
  const facts = [`Patient ${patient}`, cohort, labelOf(summary, audit), ...wrong].join(" · ");
  Object.assign($("slide-facts"), { textContent: facts, title: facts });
}

$("task").onchange = $("model").onchange = () => {
  const ofTask = run.audits.filter(({ task }) => task === $("task").value);
  choose({ audit: run.audits.indexOf(ofTask.find(({ model }) => model === $("model").value) ?? ofTask[0]) });
};
for (const name of Object.values(LAYER_KEYS)) $(`show-${name}`).onchange = redraw;
$("opacity").oninput = redraw;
$("heat-kind").onchange = () => {
  shown?.heatmap.repaint();
  redraw();
};
$("tile-image").onclick = $("tile-saliency").onclick = () => $("tile-panels").classList.toggle("large");
document.onkeydown = (event) => {
  if (event.target === $("filter") || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  if (Object.hasOwn(LAYER_KEYS, key)) $(`show-${LAYER_KEYS[key]}`).click();
  else if (key === "j" || key === "k") list.step(key === "j" ? 1 : -1);
  else return;
  event.preventDefault(); // or a focused menu would jump to that letter
};

$("notices").append(...run.notices.map((notice) => element("p", { className: "banner" }, notice)));
const [audit, slide] = location.hash.slice(1).split("/").map(Number);
choose({ audit: run.audits[audit] ? audit : 0, slide: run.slides[slide] ? slide : 0 });
