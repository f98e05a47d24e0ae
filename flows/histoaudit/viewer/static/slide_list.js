// The list of slides, with each one's label and score for the chosen audit.

import { $, colourAt, element, heatOf, percent, probability, rgb } from "./page.js";

export const fileName = (path) => path.split(/[\\/]/).at(-1);

const LAST = Number.MAX_VALUE;
const ORDERS = {
  patient: () => 0,
  wrong: (summary) => (summary.untested ? LAST : -summary.wrong_share),
  high: (summary) => (summary.untested ? LAST : -summary.score),
  low: (summary) => (summary.untested ? LAST : summary.score),
};

export class SlideList {
  constructor(run, choose) {
    Object.assign(this, { run, choose, rows: [], shown: [] });
    $("filter").oninput = $("order").onchange = () => this.arrange();
  }

  fill(audit, summaries) {
    this.rows = this.run.slides.map(({ slide, patient, cohort }, number) => {
      const summary = summaries[number];
      const facts = [labelOf(summary, audit), ...(cohort === "internal" ? [] : [cohort]), patient].join(" · ");
      const chip = element(
        "span",
        { className: "chip", title: "Pooled score of the labelled tiles" },
        summary.untested ? "" : probability(summary.score).toFixed(2),
      );
      if (!summary.untested)
        chip.style.background = rgb([...colourAt(this.run.colours, heatOf(summary.score, audit)), "/ 0.6"]);
      const parts = [element("span", {}, fileName(slide)), chip, element("span", { className: "aside" }, facts)];
      const button = element("button", { title: slide, onclick: () => this.choose(number) }, ...parts);
      return { number, summary, button, text: `${slide} ${facts} ${cohort}`.toLowerCase() };
    });
    this.arrange();
  }

  arrange() {
    const [words, rank] = [$("filter").value.toLowerCase().split(/\s+/), ORDERS[$("order").value]];
    this.shown = this.rows.filter(({ text }) => words.every((word) => text.includes(word)));
    this.shown.sort((a, b) => rank(a.summary) - rank(b.summary));
    $("slides").replaceChildren();
    for (const { button } of this.shown) $("slides").append(button);
    const excluded = this.run.excluded ? `, ${this.run.excluded} more excluded` : "";
    $("slide-count").replaceChildren(
      `${this.shown.length} of ${this.rows.length} slides${excluded} `,
      ...[element("kbd", { title: "Next slide" }, "J"), " ", element("kbd", { title: "Previous slide" }, "K")],
    );
  }

  mark(number) {
    this.current = number;
    $("slides").querySelector("[aria-current]")?.removeAttribute("aria-current");
    this.rows[number].button.setAttribute("aria-current", "true");
    this.rows[number].button.scrollIntoView({ block: "nearest" });
  }

  step(by) {
    const next = this.shown[this.shown.findIndex(({ number }) => number === this.current) + by];
    if (next) this.choose(next.number);
  }
}

export function labelOf(summary, { positive, negative }) {
  if (summary.untested) return summary.untested;
  const share = summary.positive_share;
  return share === 1 ? positive : share === 0 ? negative : `${percent(share)} labelled ${positive}`;
}
