"""What a model's folder holds for those who use it: a reference of its training slides, and its card."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cdnet.artifacts.cautions import about_pretraining
from cdnet.artifacts.lineage import Lineage
from cdnet.artifacts.model import REFERENCE, ModelCard
from cdnet.artifacts.run_features import features_of
from cdnet.artifacts.unjudged import UNJUDGED, has_unjudged_patches
from cdnet.cohort.splits import Case
from cdnet.config.evaluation import TITLES
from cdnet.config.prediction import PredictionSettings
from cdnet.geometry import TILE_MPP, TILE_UM
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.run import Run
from cdnet.mil.bags import Bags, Subset
from cdnet.mil.reference import Attend, Reference
from cdnet.mil.statistics import Estimate
from cdnet.mil.trust import Checks

VERSION = 7
FILE = "MODEL_CARD.md"
_RESULTS = {
    "metrics": "Test slides",
    "patient_metrics": "Test patients",
    "site_held_out": "The same method, on sites that it was not trained on",
    "floor": "For comparison: a plain mean of the tiles",
    "site_alone": "For comparison: the site alone",
}


def complete(
    folder: Path, run: Run, slides: Sequence[PlannedSlide], bags: Bags, results: Mapping[str, Any], attend: Attend
) -> None:
    """For a folder that has the rest of the model. `bags[i]` is that of `slides[i]`, and all are labelled."""
    from cdnet.report.card import render

    plan = run.plan
    assert plan.scheme
    card, cases = ModelCard.at(str(folder)), [slide.case for slide in slides if slide.case]
    learnt = {at: case for at, case in enumerate(cases) if case.side != "test"}
    tested = {at: case for at, case in enumerate(cases) if case.side in plan.scheme.tested}
    rows_per_tile = card.rows_per_tile(str(folder))
    unjudged = has_unjudged_patches(features_of(run), rows_per_tile)
    patients = [case.patient for case in learnt.values()]
    reference = Reference.fit(Subset(bags, np.array([*learnt])), patients, attend, unjudged)
    reference.save(folder / REFERENCE)
    if card.encoder:
        from cdnet.models.folder import write_timm_config

        write_timm_config(folder)

    checks = Checks.of(reference, rows_per_tile, card.within_regions, PredictionSettings())
    # No slide or patient is named: the card travels with the model.
    cautions = about_pretraining(Lineage.at(str(folder)), [slides[at] for at in tested])
    if unjudged:
        cautions.append(f"The features {UNJUDGED}. Embed the slides again, and train on those features.")
        run.warn(cautions[-1])
    if not all(slide.patient for slide in slides):
        cautions.append("The sheet named no patients. If one has several slides, the test results are too good.")
    if plan.scheme.by == "site" and any(case.has_site_code for case in cases):
        cautions.append("The split is by TCGA site code, so a test slide's hospital may also be in the training set.")
    text = render(
        classes=card.classes,
        positive=card.positive_class,
        recall={name: Estimate(**figure) for name, figure in results["recall"].items()},
        encoder=card.encoder,
        results={
            title: [Estimate(**results[key][name]) for name in ("auc", "accuracy")]
            for key, title in _RESULTS.items()
            if key in results
        },
        split=plan.scheme,
        folds=plan.scheme.outer_folds,
        cohort={name: [*_numbers(learnt, name), *_numbers(tested, name)] for name in card.classes},
        sites=len({case.site for case in cases if case.site}),
        method=dict(_method(card, folder)),
        checks=checks,
        tiles=np.ceil(reference.rows[[0, -1]] / rows_per_tile).astype(int),
        cautions=[*cautions, *checks.omissions(card.members)],
    )
    (folder / FILE).write_text(text, encoding="utf-8")


def _numbers(cases: Mapping[int, Case], label: str) -> tuple[int, int]:
    patients = [case.patient for case in cases.values() if case.label == label]
    return len(set(patients)), len(patients)


def _method(card: ModelCard, folder: Path) -> Iterator[tuple[str, str]]:
    yield "Target", f"The sheet's column {card.target}"
    if not card.encoder:
        yield "Features", f"By {card.origin}"
    if card.tiling:
        yield "Tiles", f"{TILE_UM:g} µm at {TILE_MPP} µm per pixel, with at least {card.tiling.min_tissue:.0%} tissue"
    for part in card.encoder_parts(str(folder)):
        size = part["recipe"].get("size")
        yield "Encoder", f"{part['name']}, {f'{size}, pre-trained without labels' if size else 'published weights'}"
    yield "Classifier", f"{TITLES[card.mil.classifier]}, an ensemble of {card.members}"
    yield "Patients", f"Scored by {card.patient_rule}"
    yield "Calibration", f"Temperature {1 / card.calibration.scale:.2f}, fitted on validation slides"
