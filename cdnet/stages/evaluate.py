"""The evaluate step: trains the slide classifiers, scores the test slides once, and stores the model."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cdnet.cohort.splits import check_split
from cdnet.errors import Refusal
from cdnet.stages import model, scoring
from cdnet.stages.encoders import Stored
from cdnet.stages.feature_set import Features, open_features
from cdnet.stages.lineage import Lineage
from cdnet.stages.run import Receipt, Run, Slide, tally
from cdnet.store.keys import digest

VERSION = 1
MODEL = "model"


def evaluate(run: Run) -> None:
    features, scheme = features_of(run), run.plan.scheme
    assert scheme
    slides = [slide for slide in run.plan.slides if slide.case and slide.slide_id in features.bags]
    check_split([slide.case for slide in slides if slide.case], scheme, False)
    inputs = [(features.bags[slide.slide_id].content, slide.content, slide.patient, slide.case) for slide in slides]
    lineage = features.lineage(run).named_by(run.plan)
    key = digest(VERSION, inputs, scheme, run.settings.mil, features.maker, features.tiling, lineage)
    output, computed = run.store.ensure("evaluate", key, partial(_evaluate, run, features, slides, lineage))
    results = {"predictions": output.uri(scoring.PREDICTIONS), "model": output.uri(MODEL)}
    results["metrics"] = output.facts["metrics"]
    run.record("evaluate", Receipt(work=tally(int(computed), int(not computed)), results=results))


def features_of(run: Run) -> Features:
    if not run.features:
        uri = run.plan.features or run.receipts("collect", required=True)[0].results["feature_set"]
        run.features = open_features(uri)
    return run.features


def _evaluate(run: Run, features: Features, slides: Sequence[Slide], lineage: Lineage, folder: Path) -> dict[str, Any]:
    from cdnet.mil import evaluation

    encoder, scheme, mil = features.encoder, run.plan.scheme, run.settings.mil
    assert scheme
    if encoder and Stored.at(encoder.uri) != encoder:
        raise Refusal(f"The encoder {encoder.uri} has changed since it made these features. Embed the slides again.")
    cases = [slide.case for slide in slides if slide.case]
    bags = scoring.open_bags(run, features, slides)
    run.progress("evaluate", 0, mil.epochs)
    done = evaluation.evaluate(bags, cases, scheme, mil, lambda epoch: run.progress("evaluate", epoch, mil.epochs))

    learners = Lineage.of(slide for slide, case in zip(slides, cases, strict=True) if case.side != "test")
    (folder / MODEL).mkdir()
    done.fit.ensemble.save(folder / MODEL / model.CLASSIFIER)
    model.ModelCard(
        classes=done.classes,
        calibration=done.calibration,
        mil=mil,
        encoder=encoder.content if encoder else None,
        tiling=features.tiling,
        learnt_from=Lineage.union([learners, lineage]),
        validation_loss=done.fit.validation_loss.round(5).tolist(),
    ).save(folder / MODEL, encoder)
    lineage.save(folder / MODEL)
    splits = ["test" if case.side in scheme.tested else "val" if case.validates else "train" for case in cases]
    return {"metrics": scoring.write_predictions(folder, slides, splits, done.classes, done.verdicts)}
