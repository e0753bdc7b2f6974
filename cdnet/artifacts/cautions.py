"""The sentences that tell a reader how a result was obtained, and what may make it misleading."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from cdnet.artifacts.assessment import Assessment, Comparison
from cdnet.artifacts.dependence import Dependence
from cdnet.artifacts.feature_set import Features
from cdnet.artifacts.lineage import Lineage
from cdnet.artifacts.model import ModelCard
from cdnet.cohort.confounding import confounded
from cdnet.cohort.hospitals import ADD_THE_TABLE
from cdnet.graph.plan import Plan, PlannedSlide
from cdnet.report.findings import Rows
from cdnet.statistics.estimate import TITLES, Estimate
from cdnet.tasks.base import Task
from cdnet.wording import count, examples

FEW_PATIENTS = 30
_SUSPICIOUS_SCORE = 0.95
_SUSPICIOUS_ERROR = 3
_MIN_DEPENDENCE = 0.02


def protocol(plan: Plan, card: ModelCard, lineage: Lineage, tested: Sequence[PlannedSlide]) -> Iterator[str]:
    """Yields sentences on how the model was tested."""
    yield from _frozen_protocol() if plan.model else _training_protocol(plan)
    yield from about_training(card)
    if not _known_overlap(lineage, tested):
        yield _possible_overlap(lineage, tested) or "No test patient was among the encoder's pre-training patients."
    yield (
        "Confidence intervals take patients as the unit, not slides. They reflect the limited size of the test "
        "set, but not the variation from retraining the model."
    )


def _frozen_protocol() -> Iterator[str]:
    yield "The model, its baselines and any threshold were frozen. Nothing was fitted or calibrated on these slides."
    yield "A slide counts only if the model learnt neither from it nor from a patient with the same id."


def _training_protocol(plan: Plan) -> Iterator[str]:
    assert plan.scheme
    if plan.scheme.outer_folds:
        yield (
            f"The results come from {plan.scheme.outer_folds}-fold cross-validation. Each patient was tested once, "
            "and the metrics are computed over all folds together."
        )
    unit = "patient" if all(slide.patient for slide in plan.slides if slide.case) else "slide"
    if not plan.scheme.patients_cross:
        scope = " of the same fold" if plan.scheme.outer_folds else ""
        yield f"No {unit} is in both the training set and the test set{scope}."
    yield "The test slides were not used to choose the best epoch, the calibration or any threshold."


def about_training(card: ModelCard) -> Iterator[str]:
    """Yields the settings that change what the numbers of slides and patients mean."""
    if card.mil.train_fraction < 1:
        yield (
            f"The model learnt from only {100 * card.mil.train_fraction:g}% of the training patients "
            "(mil.train_fraction). Any count of the training set includes the others."
        )
    if card.mil.bag == "patient":
        yield (
            "A patient's slides were scored together (mil.bag=patient), so the results by slide count each patient "
            "once for every slide."
        )


def cautions(
    plan: Plan,
    card: ModelCard,
    lineage: Lineage,
    tested: Sequence[PlannedSlide],
    found: Assessment,
    dependence: Dependence | None,
    lost: int,
) -> Iterator[str]:
    """Yields the warnings at the top of the report. `lost` is the number of slides that were empty or failed.

    The gravest come first, since the terminal shows only a few: a test that is not fair, then a model that may have
    learnt nothing or the wrong thing, and then the rest.
    """
    grave = [text for text in dict.fromkeys(plan.grave_warnings) if text in plan.warnings]
    yield from about_edits(card.task, found)
    if overlap := _known_overlap(lineage, tested):
        yield overlap
    yield from grave
    yield from lineage.unlearnt
    yield from about_chance(card.task, found)
    yield from about_sites(card.task, found, tested)
    yield from about_colour(card.task, found)
    yield from about_covariates(card, found)
    yield from (text for text in plan.warnings if text not in grave)
    if dependence and dependence.share < _MIN_DEPENDENCE:
        yield (
            "The features hardly depend on the 20× input, so this CD-Net behaves like a 5× encoder. "
            "Compare it with the encoder vit@20x."
        )
    if lineage.caveat:
        yield lineage.caveat
    if found.test_patients < FEW_PATIENTS:
        yield (
            f"The test set has only {count(found.test_patients, 'patient')}. "
            "Rely on the confidence intervals, not on the point estimates."
        )
    if found.floor and found.classifier != "mean_pooling":
        yield from _about_baseline(card.task, found.floor)
    error, trivial = (found.by_slide.get(name, Estimate()).value for name in ("mae", "mae_of_median"))
    if error and trivial and error > _SUSPICIOUS_ERROR * trivial:
        yield "The errors far exceed the labels' own spread. Check that they are in the unit that the model learnt."
    if lost:
        yield f"The results leave out {count(lost, 'slide')} that had no usable tissue or could not be processed."


def about_focus(slides: Rows, scored: Collection[str]) -> Iterator[str]:
    """Warns of the mostly blurred slides among those that count. `slides` are the rows of the slide table."""
    blurred = [row["slide_id"] for row in slides if row.get("blurred") and row["slide_id"] in scored]
    if blurred:
        yield f"The results include {count(len(blurred), 'mostly blurred slide')}: {examples(blurred)}."


def about_edits(task: Task, found: Assessment) -> Iterator[str]:
    """Counts the test slides that were edited in the viewer, and gives the score without those edits."""
    edits = found.test_edits
    if not edits:
        return
    title = TITLES[task.metric]
    text = (
        f"Test slides were changed in the viewer: {edits.edited:,} edited and {edits.excluded:,} excluded. "
        "If that was done after seeing their errors, the results are too good."
    )
    if not edits.without_edits:
        yield f"{text} The {title} without the edits could not be computed. {edits.problem}"
        return
    text += (
        f" Without the edits, the {title} is {edits.without_edits} on {count(edits.slides, 'slide')}, "
        f"against {found.by_slide[task.metric]} with them."
    )
    if edits.unscored:
        text += f" That leaves out {count(edits.unscored, 'slide')} that had no usable tissue or failed when unedited."
    yield text


def about_exclusions(plan: Plan) -> Iterator[str]:
    if excluded := [f"{slide.slide_id} ({slide.excluded})" for slide in plan.slides if slide.excluded]:
        yield f"The results leave out {count(len(excluded), 'slide')} excluded in the viewer: {examples(excluded)}."


def about_chance(task: Task, found: Assessment) -> Iterator[str]:
    """A model that has learnt nothing can still beat a baseline that falls below chance, so chance is checked too."""
    score = found.by_slide[task.metric]
    if score.value is not None and not score.is_above(task.CHANCE):
        yield (
            f"The model is not significantly better than chance: its {TITLES[task.metric]} is {score}, "
            f"and guessing gives {task.CHANCE:g}."
        )


def about_colour(task: Task, found: Assessment) -> Iterator[str]:
    """Warns unless the model is significantly better than colour alone, or colour alone has no score."""
    colour, metric = found.colour_alone, task.metric
    if not colour or colour.metrics[metric].value is None or _model_beats(colour, metric):
        return
    scores = (found.by_slide[metric].value, colour.metrics[metric].value)
    figures = " against ".join("undefined" if score is None else f"{score:.3f}" for score in scores)
    lead = colour.lead[metric] if colour.lead else Estimate()
    if lead.value is not None:
        figures += f", a difference of {lead}"
    if (lead.high or 0) < 0:
        verdict = "does worse"
        meaning = "Stain or scanner may give the label away, and may be all that the model reads."
    else:
        verdict = "is not significantly better"
        patients = count(found.test_patients, "test patient")
        meaning = f"It may read nothing but stain or scanner, or {patients} may be too few to tell."
    yield f"The model {verdict} than colour alone: {TITLES[metric]} {figures}. {meaning}"


def why_no_colour(features: Features, found: Assessment) -> str:
    """Returns why the comparison has no colour-alone baseline, or an empty string if it has one."""
    if found.colour_alone:
        return ""
    if not features.members:
        reason = "these features were imported, and cdnet measures colour only when it embeds the slides itself"
    elif not features.colours:
        reason = "this feature set was made before cdnet measured colour: embed the slides again to get one"
    else:
        reason = "the model was trained on features whose colour was not measured"
    return f"There is no colour-alone baseline, because {reason}."


def about_covariates(card: ModelCard, found: Assessment) -> Iterator[str]:
    """Warns if the covariates alone score above the image features, or if the features show no gain over them."""
    clinical, features, difference = found.clinical_alone, found.features_alone, found.clinical_over_features
    if not (clinical and features and difference):
        return
    metric = card.task.metric
    title = TITLES[metric]
    if (difference.value or 0) > 0:
        names = examples([covariate.name for covariate in card.covariates])
        scores = " against ".join(f"{method.metrics[metric].value:.3f}" for method in (clinical, features))
        doubt = "" if difference.is_above(0) else ", which may be chance"
        yield (
            f"The covariates alone ({names}) score above the image features alone: {title} {scores}. "
            f"The difference is {difference}{doubt}."
        )
    if (clinical.metrics[metric].value or 0) > _SUSPICIOUS_SCORE:
        yield "The covariates alone all but give the label. Check that none is derived from it, or known only later."
    if clinical.lead and (clinical.lead[metric].high or 0) < 0:
        loss = clinical.lead[metric]
        yield f"The model does worse than the covariates alone. Adding the features changes the {title} by {loss}."
    elif not clinical.lead:
        yield "The image features add nothing to the covariates: the predictions are the same without them."
    elif clinical.lead[metric].value is not None and not _model_beats(clinical, metric):
        yield (
            "The image features are not shown to add anything to the covariates. "
            f"Adding them changes the {title} by {clinical.lead[metric]}."
        )


def about_frozen_model(seen: int, flagged: int) -> Iterator[str]:
    """`seen` slides were left out, and `flagged` test slides were not."""
    if seen:
        yield f"The results leave out {count(seen, 'slide')} that the model learnt from, or whose patient it did."
    if flagged:
        yield f"The results include {count(flagged, 'flagged slide')}, on which the model may not be reliable."


def about_pretraining(lineage: Lineage, tested: Sequence[PlannedSlide]) -> list[str]:
    """Returns every warning about the encoder's pre-training."""
    overlap = _known_overlap(lineage, tested) or _possible_overlap(lineage, tested)
    return [text for text in (overlap, *lineage.unlearnt, lineage.caveat) if text]


def _known_overlap(lineage: Lineage, tested: Sequence[PlannedSlide]) -> str | None:
    seen = {slide.case.patient for slide in tested if slide.case and lineage.knows(slide)}
    if not seen:
        return None
    in_folds = all(slide.case and slide.case.side != "test" for slide in tested)
    subject = "All folds share one encoder. It" if in_folds else "The encoder"
    return f"{subject} was pre-trained, without labels, on slides of {count(len(seen), 'test patient')}."


def _possible_overlap(lineage: Lineage, tested: Sequence[PlannedSlide]) -> str | None:
    """Returns why an encoder that saw no test slide may still have seen a test patient, if it may have."""
    if not lineage.complete:
        return "The encoder's pre-training data is not recorded. Check that it did not include the test patients."
    if lineage.nameless:
        return (
            f"The encoder was not pre-trained on any test slide. However, {count(len(lineage.nameless), 'slide')} in "
            "its pre-training data had no named patient: check that they are not from test patients."
        )
    if lineage.slides and not all(slide.patient for slide in tested):
        return (
            "The encoder was not pre-trained on any test slide. However, there are test slides with no named patient: "
            "check that the pre-training data has no other slides from those patients."
        )
    return None


def about_scanners(stratum_of: Mapping[str, str], slides: Rows) -> list[str]:
    """Warns if scan resolution predicts the label. Tiles are resized to one scale, but their sharpness reveals it."""
    scanned = [row for row in slides if row["mpp"] and row["slide_id"] in stratum_of]
    labels = [stratum_of[row["slide_id"]] for row in scanned]
    text = confounded(labels, [f"a resolution of {row['mpp']:.2f} µm per pixel" for row in scanned])
    return [text] if text else []


def about_detail(found: Dependence | None) -> str:
    if not found:
        return "The features' dependence on the 20× input was not measured, because that needs the slide files."
    return (
        f"Detail that is visible only above 5× accounts for {found.share:.0%} of the variation in its features. A "
        "value near 0% would mean that the encoder ignores its 20× input. This was measured on "
        f"{count(found.tiles, 'tile')} from {count(found.slides, 'slide')}."
    )


def about_sites(task: Task, found: Assessment, tested: Sequence[PlannedSlide]) -> Iterator[str]:
    metric = task.metric
    title = TITLES[metric]
    if found.site_alone and found.site_alone.metrics[metric].is_above(task.CHANCE):
        meaning = "The model may be recognising each site's stain or scanner instead of the disease."
        if all(slide.case and slide.case.has_site_code for slide in tested):
            meaning = (
                "These sites are TCGA site codes, and each code belongs to one TCGA project, so this is expected if "
                "the label is the project. Otherwise, the model may be recognising each site's stain or scanner "
                f"instead of the disease. {ADD_THE_TABLE}"
            )
        yield f"The site alone predicts the label: its {title} is {found.site_alone.metrics[metric]}. {meaning}"
    if found.site_held_out and _model_beats(found.site_held_out, metric):
        score = found.site_held_out.metrics[metric]
        yield f"At sites that the model was not trained on, the {title} falls to {score}."


def _about_baseline(task: Task, baseline: Comparison) -> Iterator[str]:
    metric = task.metric
    highest_gain = baseline.lead[metric].high if baseline.lead else None
    if highest_gain is not None and not _model_beats(baseline, metric):
        verdict = "does worse" if highest_gain < 0 else "is not significantly better"
        score = baseline.metrics[metric]
        yield f"The model {verdict} than the mean-pooling baseline, whose {TITLES[metric]} is {score}."


def _model_beats(other: Comparison, metric: str) -> bool:
    """Returns whether the whole 95% interval of the model's score minus the other method's is above zero."""
    return bool(other.lead and other.lead[metric].is_above(0))
