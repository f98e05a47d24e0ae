"""What a rerun says about the work that it did."""

import pytest

from histoaudit.core.stages import Product, Stage
from histoaudit.core.store import digest_of
from histoaudit.flows.changes import changes_since
from histoaudit.flows.journal import Journal
from histoaudit.v1.tiling_pb2 import SlideSource, TileSlideRequest

SLIDES = {f"P-{number}.svs": f"pixels {number}" for number in range(4)}


def run(store, slides=SLIDES, epochs=3, mpp=0.5, scoring_version=1, explain=False):
    """Two folds, each trained on one half of the slides and scoring the other."""
    journal = Journal()

    def call(step, version, inputs, parameters, request=None, slide=None):
        made = digest_of([step, inputs, parameters]).encode()
        outcome = Stage(step, version).run_once(
            store, inputs, parameters, lambda: Product({"out": store.put(made, "bin")}), slide
        )
        journal.note(step, request, outcome, 1)
        return outcome.manifest.objects["out"]

    packs = []
    for path, pixels in slides.items():
        request, digest = TileSlideRequest(slide=SlideSource(path=path)), digest_of(pixels)
        packs.append(call("Tiling", 1, {"slide": digest}, {"recipe": {"mpp": mpp}}, request, digest))
    for fold in (0, 1):
        seen, tested = (store.put(digest_of(packs[half::2]).encode(), "bin") for half in (fold, 1 - fold))
        model = call("Training", 1, {"training_tiles": seen}, {"recipe": {"epochs": epochs}, "seed": fold})
        call("Scoring", scoring_version, {"tiles": tested, "model_0": model}, {})
        if explain:
            call("Saliency", 1, {"tiles": tested, "model": model}, {})
    return journal


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({}, []),
        ({"epochs": 4}, ["Training: 2 of 2, as `epochs` went from 3 to 4.", "Scoring: 2 of 2, as the model is new."]),
        ({"scoring_version": 2}, ["Scoring: 2 of 2, as this version of histoaudit computes it differently."]),
        ({"explain": True}, ["Saliency: 2 of 2, as the last run had no such work."]),
        (
            {"slides": SLIDES | {"P-0.svs": "rescanned", "P-9.svs": "another"}},
            [
                "Tiling: 2 of 5; 1 as the slide's files changed; 1 as the last run did not use the slide.",
                "Training: 1 of 2, as the fold's tiles or labels changed.",
                "Scoring: 2 of 2; 1 as the model is new; 1 as the tiles changed.",
            ],
        ),
    ],
)
def test_each_step_that_ran_again_has_its_cause(store, change, told):
    earlier = run(store).last_attempt()

    assert list(map(str, changes_since(store, earlier, run(store, **change)))) == told


def test_slides_that_moved_are_known_by_their_content(store):
    earlier = run(store).last_attempt()

    journal = run(store, {f"moved/{path}": pixels for path, pixels in SLIDES.items()}, mpp=1.0)

    assert changes_since(store, earlier, journal)[0].causes == {"`mpp` went from 0.5 to 1.0": 4}


def test_a_first_run_has_nothing_to_explain(store):
    assert changes_since(store, None, run(store)) == []
