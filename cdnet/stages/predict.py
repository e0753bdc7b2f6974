"""The predict step: a stored model's verdict on new slides."""

from pathlib import Path
from typing import Any

from cdnet.events import some
from cdnet.stages import model, scoring
from cdnet.stages.evaluate import features_of
from cdnet.stages.run import Receipt, Run, tally
from cdnet.store.keys import digest, file_digest
from cdnet.store.uris import join, local_path

VERSION = 1


def predict(run: Run) -> None:
    assert run.plan.model
    card, features = model.ModelCard.at(run.plan.model), features_of(run)
    classifier = local_path(join(run.plan.model, model.CLASSIFIER))
    if not (slides := [slide for slide in run.plan.slides if slide.slide_id in features.bags]):
        run.warn("No slide has tiles to predict from.")
        return

    learnt_from = card.learnt_from.named_by(run.plan)
    if seen := [slide.slide_id for slide in slides if learnt_from.knows(slide)]:
        run.warn(
            "The model learnt from these slides, or from patients with the same ids, so they are left out of the "
            f"metrics (if those are other people, give the ids a prefix): {some(seen)}"
        )

    def write(folder: Path) -> dict[str, Any]:
        from cdnet.mil.ensemble import Ensemble
        from cdnet.mil.evaluation import judge

        bags = scoring.open_bags(run, features, slides)
        verdicts = judge(Ensemble.load(classifier), bags, [card.calibration] * len(slides))
        splits = ["train" if learnt_from.knows(s) else "test" if s.case else "new" for s in slides]
        return {"metrics": scoring.write_predictions(folder, slides, splits, card.classes, verdicts)}

    inputs = [(features.bags[slide.slide_id].content, slide.patient, slide.case) for slide in slides]
    output, computed = run.store.ensure("predict", digest(VERSION, inputs, seen, card, file_digest(classifier)), write)
    results = {"predictions": output.uri(scoring.PREDICTIONS), "model": run.plan.model}
    if output.facts["metrics"]:
        results["metrics"] = output.facts["metrics"]
    run.record("predict", Receipt(work=tally(int(computed), int(not computed)), results=results))
