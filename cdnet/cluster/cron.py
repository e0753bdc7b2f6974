"""Translates the five-field cron that people type into Kubeflow's.

Kubeflow's cron has six fields with the seconds first, no day 7, and one time zone for the whole cluster.
It accepts five fields without complaint, and then runs `0 2 * * *` every hour.
"""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from functools import cache
from itertools import islice, pairwise, product, takewhile
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError
from tzlocal import get_localzone_name

from cdnet.errors import Refusal

_NAMED = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FORMAT_HINT = "Write minute, hour, day of the month, month and day of the week: '0 2 * * MON' is Mondays at 02:00."
_DAYS_OF_EVERY_MONTH = set(range(1, 29))


def local_zone_name() -> str:
    try:
        return get_localzone_name() or "UTC"
    except ZoneInfoNotFoundError:
        raise Refusal("This machine's time zone cannot be determined. Give --timezone.") from None


def zone_named(name: str) -> tzinfo:
    """Returns the time zone with this name, whatever its case."""
    key = _zone_keys().get(name.strip().lower())
    if not key:
        raise Refusal(f"There is no time zone {name!r}. Write it as Europe/Berlin, America/New_York or UTC.")
    return ZoneInfo(key)


@dataclass(frozen=True)
class Timetable:
    """A cron as the user typed it, with the user's time zone and the cluster's."""

    typed: str
    zone: tzinfo
    cluster_zone: tzinfo

    def for_kubeflow(self, now: datetime) -> str:
        """Returns Kubeflow's cron for the same times, at the present offset between the two zones."""
        cron = self._parse(now)
        offset = self._offset_minutes(now)
        days, weekdays = self._days(cron)
        months = cron.months

        hours, minutes, day_shifts = set(), set(), set()
        for hour, minute in product(cron.hours, cron.minutes):
            day_shift, minute_of_day = divmod(60 * hour + minute + offset, 24 * 60)
            hours.add(minute_of_day // 60)
            minutes.add(minute_of_day % 60)
            day_shifts.add(day_shift)
        # A cron fires at every combination of its hours and minutes, so the moved times must still be all of them.
        fits = len(hours) * len(minutes) == len(cron.hours) * len(cron.minutes)

        # If some days are left out, all the times must move to the same day.
        every_date = len(days) == 31 and len(months) == 12
        if len(weekdays) < 7 or not every_date:
            fits &= len(day_shifts) == 1
        shift = min(day_shifts)
        weekdays = {(day + shift) % 7 for day in weekdays}

        # A date must not move into another month.
        if shift and not every_date:
            moved_days = {day + shift for day in days}
            fits &= days | moved_days <= _DAYS_OF_EVERY_MONTH
            fits &= len(weekdays) == 7 or len(months) == 12
            days = moved_days

        if not fits:
            raise Refusal(
                f"The cron {self.typed!r} cannot be written as one cron in the cluster's time zone, which is "
                f"{offset / 60:+g} hours away. Choose another time of day, or give the time in that zone with "
                f"--timezone {self.cluster_zone}."
            )
        fields = (_field(minutes, 60), _field(hours, 24), _field(days, 31), _field(months, 12), _field(weekdays, 7))
        return f"0 {' '.join(fields)}"

    def drifts(self, now: datetime) -> bool:
        """Returns whether daylight saving time will move the runs within a year."""
        offsets = {self._offset_minutes(now + timedelta(weeks=week)) for week in range(53)}
        return len(offsets) > 1

    def _days(self, cron: CronSim) -> tuple[set[int], set[int]]:
        """Returns the days of the month and of the week. If both name some days, Kubeflow runs on those of either."""
        days = set(cron.days)
        weekdays = {int(str(day)) % 7 for day in cron.weekdays}
        both_restricted = len(days) < 31 and len(weekdays) < 7
        if cron.day_and and both_restricted:
            raise Refusal(
                f"The cron {self.typed!r} has a step in one day field and days in the other, which cron programs "
                "read in different ways. List the days instead of giving a step."
            )
        if not (cron.day_and or both_restricted):
            return set(range(1, 32)), set(range(7))
        return days, weekdays

    def _offset_minutes(self, at: datetime) -> int:
        """Returns how far the cluster's clock is ahead of the user's."""
        cluster_clock = at.astimezone(self.cluster_zone).replace(tzinfo=None)
        user_clock = at.astimezone(self.zone).replace(tzinfo=None)
        return (cluster_clock - user_clock) // timedelta(minutes=1)

    def _parse(self, now: datetime) -> CronSim:
        text = _NAMED.get(self.typed.strip().lower(), self.typed)
        fields = text.upper().replace("?", "*").split()
        if len(fields) != 5:
            raise Refusal(f"A cron has five fields, and {self.typed!r} has {len(fields)}. {_FORMAT_HINT}")
        if "L" in fields[2] or re.search(r"[L#]", fields[4]):
            raise Refusal(f"Kubeflow cannot schedule the last or the nth day of a month, as {self.typed!r} asks.")
        fields[4] = re.sub(r"(?<!SUN)-SUN", "-7", fields[4])  # so that FRI-SUN is an ascending range
        try:
            return CronSim(" ".join(fields), now)
        except CronSimError as error:
            raise Refusal(f"{error} in the cron {self.typed!r}. {_FORMAT_HINT}") from None


def next_times(kubeflow_cron: str, now: datetime, number: int) -> list[datetime]:
    """Returns the times of the next runs. `now` must be in the cluster's time zone."""
    return list(islice(CronSim(kubeflow_cron, now), number))


def longest_gap(kubeflow_cron: str, now: datetime) -> timedelta:
    """Returns the longest wait for a run, over the next 10,000 runs or eight years."""
    times = islice(CronSim(kubeflow_cron, now), 10_000)
    near_times = takewhile(lambda time: time.year < now.year + 9, times)
    return max(later - earlier for earlier, later in pairwise([now, *near_times]))


def _field(values: set[int], size: int) -> str:
    """Writes the values of a field that has `size` possible values, as in `0,5-6` or `*`."""
    if len(values) == size:
        return "*"
    firsts = sorted(value for value in values if value - 1 not in values)
    lasts = sorted(value for value in values if value + 1 not in values)
    ranges = zip(firsts, lasts, strict=True)
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)


@cache
def _zone_keys() -> dict[str, str]:
    return {key.lower(): key for key in available_timezones()}
