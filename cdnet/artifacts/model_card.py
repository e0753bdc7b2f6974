"""Completes a model's folder with the reference of its training slides and with MODEL_CARD.md."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cdnet.artifacts.assessing import strata_of
from cdnet.artifacts.assessment import Assessment
from cdnet.artifacts.cautions import (
    about_chance,
    about_colour,
    about_covariates,
    about_edits,
    about_pretraining,
    about_sites,
    about_training,
)
from cdnet.artifacts.lineage import Lineage
from cdnet.artifacts.model import REFERENCE, ModelCard
from cdnet.artifacts.run_features import features_of
from cdnet.artifacts.unjudged import UNJUDGED, has_unjudged_patches
from cdnet.cohort.splits import Case
from cdnet.config.evaluation import TITLES
from cdnet.config.prediction import PredictionSettings
from cdnet.geometry import TILE_UM
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.run import Run
from cdnet.mil.reference import Attended, Reference
from cdnet.mil.trust import Checks
from cdnet.report.markdown import render_model_card
from cdnet.report.views import view_of

if TYPE_CHECKING:
    from cdnet.mil.training_bags import TrainingBags

VERSION = 11
FILE = "MODEL_CARD.md"


def complete(
    folder: Path,
    run: Run,
    slides: Sequence[PlannedSlide],
    bags: "TrainingBags",
    bag_cases: Sequence[Case],
    found: Assessment,
    attended: Attended,
) -> None:
    """Writes both files into a folder that has the rest of the model. `bag_cases` has a case for each of the `bags`."""
    scheme = run.plan.scheme
    assert scheme
    card = ModelCard.at(str(folder))
    cases = [slide.case for slide in slides if slide.case]
    strata, names = strata_of(card.task, [case.label for case in cases])
    members = [(stratum, case.patient) for stratum, case in zip(strata, cases, strict=True)]
    is_training = [case.side != "test" for case in cases]
    is_tested = [case.side in scheme.tested for case in cases]
    training = list(compress(members, is_training))
    tested = list(compress(members, is_tested))

    rows_per_tile = card.rows_per_tile(str(folder))
    unjudged = has_unjudged_patches(features_of(run), rows_per_tile)
    patients = {index: case.patient for index, case in enumerate(bag_cases) if case.side != "test"}
    reference = Reference.fit(bags, patients, attended, unjudged)
    reference.save(folder / REFERENCE)
    if card.encoder:
        from cdnet.models.folder import write_timm_config

        write_timm_config(folder)

    # The card names no slide or patient, because it is shared with the model.
    cautions = list(about_edits(card.task, found))
    cautions += about_chance(card.task, found)
    cautions += about_colour(card.task, found)
    cautions += about_covariates(card, found)
    cautions += about_sites(card.task, found, list(compress(slides, is_tested)))
    cautions += about_pretraining(Lineage.at(str(folder)), list(compress(slides, is_tested)))
    if unjudged:
        cautions.append(f"The features {UNJUDGED}. Embed the slides again, and train on those features.")
        run.warn(cautions[-1])
    if not all(slide.patient for slide in slides):
        cautions.append(
            "Some or all slides have no patient id, so each was treated as a separate patient. "
            "If a patient has several slides, the test results are optimistic."
        )
    if scheme.by == "site" and any(case.has_site_code for case in cases):
        cautions.append("The split is by TCGA site code, so a test slide's hospital may also be in the training set.")
    checks = Checks.of(reference, rows_per_tile, card.within_regions, PredictionSettings())
    text = render_model_card(
        card=card,
        view=view_of(card.task, card.calibration, card.target),
        found=found,
        training_notes=list(about_training(card)),
        split=scheme,
        cohort={name: _counts(training, name) + _counts(tested, name) for name in names},
        sites=len({case.site for case in cases if case.site}),
        tile_um=TILE_UM,
        patches=card.describe_patches(str(folder)),
        encoder_parts=card.encoder_parts(str(folder)),
        classifier=TITLES[card.mil.classifier],
        checks=checks,
        tiles=np.ceil(reference.rows[[0, -1]] / rows_per_tile).astype(int),
        cautions=cautions + checks.omissions(card.members),
    )
    (folder / FILE).write_text(text, encoding="utf-8")


def _counts(members: Sequence[tuple[str, str]], name: str) -> tuple[int, int]:
    """Returns the numbers of patients and slides in that stratum. `members` has each slide's stratum and patient."""
    patients = [patient for stratum, patient in members if stratum == name]
    return len(set(patients)), len(patients)
