"""How long a run is, and the learning rate, weight decay, momentum and temperature at each of its steps."""

import math
from dataclasses import dataclass, replace

from cdnet.config.known_encoders import LAPTOP_ENCODER
from cdnet.config.pretrain import PAPER_EPOCHS, PRESETS, PretrainSettings
from cdnet.errors import Refusal

# The teacher is a running mean of the student that starts from random weights. Over n steps of momentum
# cos(m→1) it keeps at most exp(-(1 - m)·n/2) of them, and it counts as trained when that is a tenth or less.
_FORGETTING = 2 * math.log(10)
_MIN_STEPS = 100
_FIRST_TEMPERATURE = 0.04


def _cosine(start: float, end: float, step: int, steps: int) -> float:
    return end + 0.5 * (start - end) * (1 + math.cos(math.pi * step / steps))


@dataclass(frozen=True)
class TrainingSchedule:
    """The length of a run, and the values that change along it. Steps count from 0."""

    settings: PretrainSettings
    steps: int
    steps_per_epoch: int
    first_momentum: float
    warning: str | None = None
    """A warning to show if the user has shortened the run so far that it is only a trial."""

    @property
    def warmup_steps(self) -> int:
        steps = round(self.steps * self.settings.warmup_fraction)
        return steps if steps > 1 else 0  # A warm-up of one step would be one step at rate 0.

    @property
    def frozen_steps(self) -> int:
        """The head's last layer is frozen for the first epoch, but not beyond the warm-up."""
        return min(self.steps_per_epoch, self.warmup_steps)

    def learning_rate(self, step: int) -> float:
        """DINO's rate rises during the warm-up and SimCLR's is constant. Both then decay along a cosine."""
        settings = self.settings
        warmup = self.warmup_steps
        is_dino = settings.objective == "dino"
        peak = settings.learning_rate * settings.batch_size / 256 if is_dino else settings.simclr_learning_rate
        if step < warmup:
            return peak * step / (warmup - 1) if is_dino else peak
        return _cosine(peak, min(peak, settings.final_learning_rate), step - warmup, self.steps - warmup)

    def weight_decay(self, step: int) -> float:
        return _cosine(self.settings.weight_decay, self.settings.final_weight_decay, step, self.steps)

    def teacher_momentum(self, step: int) -> float:
        return _cosine(self.first_momentum, 1.0, step, self.steps)

    def teacher_temperature(self, step: int) -> float:
        last = self.settings.teacher_temperature
        first = min(_FIRST_TEMPERATURE, last)
        rising_epochs = round(0.3 * self.steps / self.steps_per_epoch) - 1
        risen = min(1.0, step // self.steps_per_epoch / rising_epochs) if rising_epochs > 0 else 1.0
        return first + (last - first) * risen


def _steps_needed(settings: PretrainSettings) -> int:
    if settings.objective == "simclr":
        return _MIN_STEPS
    return max(_MIN_STEPS, math.ceil(_FORGETTING / (1 - settings.teacher_momentum)))


def plan_schedule(n_tiles: int, settings: PretrainSettings) -> TrainingSchedule:
    """Plans a run over `n_tiles` packed tiles, or refuses a cohort that is too small for it."""
    per_epoch = n_tiles // settings.batch_size
    needed = _steps_needed(settings)
    if per_epoch == 0:
        raise _too_small(n_tiles, settings, f"that is less than one batch of {settings.batch_size:,}")
    steps = settings.epochs * per_epoch
    if settings.max_steps:
        steps = min(steps, settings.max_steps)
    schedule = TrainingSchedule(settings, steps, per_epoch, settings.teacher_momentum)
    if steps >= needed:
        return schedule
    shortened_on_purpose = settings.epochs < PAPER_EPOCHS or (settings.max_steps or needed) < needed
    if not shortened_on_purpose:
        raise _too_small(
            n_tiles,
            settings,
            f"{settings.epochs} epochs in batches of {settings.batch_size:,} make {steps:,} steps, and with fewer "
            f"than {needed:,} the encoder stays close to its random start",
        )
    warning = f"This is a trial run: pre-training takes {steps:,} steps, and this recipe needs {needed:,} or more."
    momentum = max(0.0, min(settings.teacher_momentum, 1 - _FORGETTING / steps))
    return replace(schedule, first_momentum=momentum, warning=warning)


def _too_small(n_tiles: int, settings: PretrainSettings, why: str) -> Refusal:
    advice = [f"skip pre-training with a published encoder, such as --encoder {LAPTOP_ENCODER}"]
    tiny_batch = PRESETS["tiny"]["batch_size"]
    if n_tiles >= 2:
        batch = min(settings.batch_size, n_tiles, 64)
        epochs = max(settings.epochs, math.ceil(_steps_needed(settings) / (n_tiles // batch)))
        advice.append(f"use --set pretrain.batch_size={batch} --set pretrain.epochs={epochs}")
    advice.append("add slides")
    if n_tiles >= tiny_batch and settings.size != "tiny":
        advice.append("use --preset tiny, as a smoke test only")
    message = f"The cohort gives {n_tiles:,} tiles for pre-training: {why}. You can {'; or '.join(advice)}."
    if n_tiles < tiny_batch:
        message += f" Even --preset tiny needs {tiny_batch} tiles."
    return Refusal(message)


# Seconds for one tile's two large views of 224 px, through teacher and student, forward and backward.
_CORE_SECONDS = {"tiny": 0.08, "small": 0.9, "medium": 1.4}
_DECODE_CORE_SECONDS = 0.005
_GPU_SECONDS = {"tiny": 1 / 5000, "small": 1 / 1700, "medium": 1 / 1200}
_RELATIVE_COST = {"cdnet": 1.0, "tnt": 1.0, "vit": 0.7, "resnet": 0.3}


def estimate_seconds(schedule: TrainingSchedule, settings: PretrainSettings, gpus: int, cores: int) -> float:
    """Estimates a run's duration, start-up included, on H100-class GPUs or else on `cores` recent x86 cores."""
    area = (settings.view_px / 224) ** 2
    if settings.views == "dino":
        area *= 1.6
    tiles = schedule.steps * settings.batch_size
    work = tiles * area * _RELATIVE_COST[settings.architecture]
    if gpus:
        return 90 + work * _GPU_SECONDS[settings.size] / gpus
    core_seconds = work * _CORE_SECONDS[settings.size] + tiles * _DECODE_CORE_SECONDS
    return 6 + core_seconds / max(1, cores) ** 0.8
