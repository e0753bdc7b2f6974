import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdnet.config.pretrain import PRESETS, TRAINED, PretrainSettings
from cdnet.errors import Refusal
from cdnet.pretrain.schedule import TrainingSchedule, estimate_seconds, plan_schedule
from tests.models.helpers import tiny


def test_values_are_the_methods():
    schedule = TrainingSchedule(PretrainSettings(batch_size=256), steps=1000, steps_per_epoch=10, first_momentum=0.996)
    assert [schedule.learning_rate(step) for step in (0, 99, 100, 550)] == pytest.approx([0, 5e-4, 5e-4, 2.505e-4])
    assert (schedule.weight_decay(500), schedule.teacher_momentum(500)) == pytest.approx((0.22, 0.998))
    assert {schedule.teacher_temperature(step) for step in range(1000)} == {0.04}
    assert schedule.frozen_steps == 10


def test_the_papers_run():
    settings = PretrainSettings(**PRESETS["tcga-lung"])
    schedule = plan_schedule(720_000, settings)
    assert (schedule.steps, schedule.steps_per_epoch, schedule.warning) == (93_700, 937, None)
    assert (schedule.learning_rate(9_369), schedule.teacher_momentum(0)) == pytest.approx((1.5e-3, 0.996))
    assert estimate_seconds(schedule, settings, 8, 64) < estimate_seconds(schedule, settings, 1, 64)
    assert estimate_seconds(schedule, settings, 1, 64) < estimate_seconds(schedule, settings, 0, 64)


def test_the_longer_recipes_temperature_rises_by_the_epoch():
    schedule = plan_schedule(76_800, PretrainSettings(teacher_temperature=0.07))
    values = [schedule.teacher_temperature(step) for step in (0, 99, 100, 2900, 9999)]
    assert values == pytest.approx([0.04, 0.04, 0.04 + 0.03 / 29, 0.07, 0.07])


def test_simclr_holds_its_rate_and_then_decays():
    schedule = plan_schedule(7680, PretrainSettings(encoder="simclr@5x"))
    assert [schedule.learning_rate(step) for step in (0, 100, 550)] == pytest.approx([1e-5, 1e-5, 5.5e-6])


@pytest.mark.parametrize("n_tiles", [144, 800, 5000])
def test_a_small_cohort_is_refused_under_the_papers_schedule(n_tiles):
    with pytest.raises(Refusal, match=r"--encoder.*--set pretrain\.batch_size.*--preset tiny"):
        plan_schedule(n_tiles, PretrainSettings())


@pytest.mark.parametrize("n_tiles", [16, 30, 144, 1_000_000])
def test_tiny_takes_the_same_steps_on_any_cohort(n_tiles):
    schedule = plan_schedule(n_tiles, tiny())
    assert (schedule.steps, schedule.warning) == (200, None)


@pytest.mark.parametrize("n_tiles", [0, 1])
def test_no_cohort_at_all(n_tiles):
    with pytest.raises(Refusal, match="add slides"):
        plan_schedule(n_tiles, tiny())


@given(
    n_tiles=st.integers(2, 3000),
    batch_size=st.sampled_from([2, 16, 768]),
    epochs=st.sampled_from([1, 2, 10, 100, 300]),
    max_steps=st.sampled_from([None, 1, 15, 5000]),
    encoder=st.sampled_from(TRAINED),
)
def test_a_schedule_trains_the_encoder_or_is_refused_with_advice_that_works(n_tiles, **values):
    try:
        schedule = plan_schedule(n_tiles, PretrainSettings(**values))
    except Refusal as refusal:
        advice = {key: int(value) for key, value in re.findall(r"--set pretrain\.(\w+)=(\d+)", str(refusal))}
        schedule = plan_schedule(n_tiles, PretrainSettings(**values | advice))
    steps = range(schedule.steps)
    assert all(schedule.learning_rate(step) > 0 for step in steps if step or not schedule.warmup_steps)
    assert schedule.frozen_steps < schedule.steps
    assert schedule.steps >= 100 or "trial" in schedule.warning
    if schedule.settings.objective == "dino":
        assert math.prod(map(schedule.teacher_momentum, steps)) <= 0.1  # what is left of the random start
