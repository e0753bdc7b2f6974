"""In words: how a result was obtained, and what a reader must know before trusting it."""

from collections.abc import Iterator, Sequence

from cdnet.artifacts.assessment import Assessment, Comparison
from cdnet.artifacts.dependence import Dependence
from cdnet.artifacts.lineage import Lineage
from cdnet.cohort.confounding import confounded
from cdnet.cohort.hospitals import ADD_THE_TABLE
from cdnet.graph.plan import Plan, PlannedSlide
from cdnet.report.findings import Rows
from cdnet.wording import count

FEW_PATIENTS = 30
_LEAST_DEPENDENCE = 0.02


def protocol(plan: Plan, lineage: Lineage, tested: Sequence[PlannedSlide]) -> Iterator[str]:
    assert plan.scheme
    if plan.scheme.outer_folds:
        yield f"Each patient was tested once, in one of {plan.scheme.outer_folds} folds; the figures pool the folds."
    unit = "patient" if all(slide.patient for slide in plan.slides if slide.case) else "slide"
    if not plan.scheme.patients_cross:
        yield f"No {unit} is on both sides."
    yield "Epochs, calibration and thresholds were chosen without the test slides."
    if not _known_overlap(lineage, tested):
        yield (
            _possible_overlap(lineage, tested) or "No test patient was among those that the encoder was pre-trained on."
        )
    yield "Intervals count patients, not slides. They show the uncertainty of this test set, not that of retraining."


def cautions(
    plan: Plan,
    lineage: Lineage,
    tested: Sequence[PlannedSlide],
    found: Assessment,
    dependence: Dependence | None,
    lost: int,
) -> Iterator[str]:
    """`lost` slides ended empty or failed."""
    yield from plan.warnings
    yield from _about_sites(found, tested)
    if overlap := _known_overlap(lineage, tested):
        yield overlap
    if dependence and dependence.share < _LEAST_DEPENDENCE:
        yield "The features hardly depend on the 20× detail, so this CD-Net acts as a 5× encoder. Compare with vit@20x."
    if lineage.caveat:
        yield lineage.caveat
    if found.test_patients < FEW_PATIENTS:
        yield f"With {count(found.test_patients, 'test patient')}, read the intervals rather than the values."
    if found.floor.lead and (lead := found.floor.lead["auc"]).high is not None and not _leads(found.floor):
        verdict = "The classifier does worse than" if lead.high < 0 else "This test does not show a gain over"
        yield f"{verdict} mean pooling, whose AUC is {found.floor.metrics['auc']}."
    if lost:
        yield f"{count(lost, 'slide')} ended empty or failed, and had no part in the figures."


def about_pretraining(lineage: Lineage, tested: Sequence[PlannedSlide]) -> list[str]:
    """All that there is to beware of."""
    return [
        text for text in (_known_overlap(lineage, tested) or _possible_overlap(lineage, tested), lineage.caveat) if text
    ]


def _known_overlap(lineage: Lineage, tested: Sequence[PlannedSlide]) -> str | None:
    if not (seen := {slide.case.patient for slide in tested if slide.case and lineage.knows(slide)}):
        return None
    in_folds = all(slide.case and slide.case.side != "test" for slide in tested)
    shared = "The folds share one label-free encoder. It" if in_folds else "The encoder"
    return f"{shared} was pre-trained, without labels, on slides of {count(len(seen), 'test patient')}."


def _possible_overlap(lineage: Lineage, tested: Sequence[PlannedSlide]) -> str | None:
    """Why an encoder that knows no test slide may still have learnt from a test patient."""
    if not lineage.complete:
        return "What the encoder was pre-trained on is not on record here: check that it leaves out the test patients."
    if lineage.nameless:
        return (
            f"The encoder was pre-trained on no test slide, but {count(len(lineage.nameless), 'slide')} that it "
            "learnt from had no named patient: check that they are not from test patients."
        )
    if lineage.slides and not all(slide.patient for slide in tested):
        return (
            "The encoder was pre-trained on no test slide, but test slides have no named patient: check that it did "
            "not learn from other slides of theirs."
        )
    return None


def about_scanners(plan: Plan, slides: Rows) -> list[str]:
    """Tiles have one scale, but their sharpness still shows the resolution at which a slide was scanned."""
    label_of = {slide.slide_id: slide.case.label for slide in plan.slides if slide.case}
    scanned = [row for row in slides if row["mpp"] and row["slide_id"] in label_of]
    labels = [label_of[row["slide_id"]] for row in scanned]
    text = confounded(labels, [f"a resolution of {row['mpp']:.2f} µm per pixel" for row in scanned])
    return [text] if text else []


def about_detail(found: Dependence | None) -> str:
    if not found:
        return "How much the features depend on the 20× detail was not measured: that needs the slides."
    return (
        f"Flattening all that is finer than 5× removes {found.share:.0%} of the features' variation, on "
        f"{count(found.tiles, 'tile')} of {count(found.slides, 'slide')}. At 0% the 20× input is ignored."
    )


def _about_sites(found: Assessment, tested: Sequence[PlannedSlide]) -> Iterator[str]:
    if found.site_alone and ((auc := found.site_alone.metrics["auc"]).low or 0) > 0.5:
        meaning = "Stain or scanner may stand in for the disease."
        if all(slide.case and slide.case.has_site_code for slide in tested):
            meaning = (
                "These sites are TCGA site codes, and each belongs to one project. If the label is the project, "
                f"that explains it. If not, stain or scanner may stand in for the disease. {ADD_THE_TABLE}"
            )
        yield f"The site alone predicts the label, with an AUC of {auc}. {meaning}"
    if found.site_held_out and _leads(found.site_held_out):
        yield f"At sites that the classifier has not seen, the AUC falls to {found.site_held_out.metrics['auc']}."


def _leads(other: Comparison) -> bool:
    """Whether the usual AUC is the higher beyond doubt."""
    return bool(other.lead and (other.lead["auc"].low or 0) > 0)
