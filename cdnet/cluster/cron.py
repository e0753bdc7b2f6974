"""The five-field cron that people type, as Kubeflow reads one.

Kubeflow's has six fields with the seconds first, no day 7, and one time zone for the whole cluster. It takes five
fields without complaint, and then runs `0 2 * * *` every hour.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from functools import cache
from itertools import groupby, islice, pairwise, takewhile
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
_FORM = "Write minute, hour, day of the month, month and day of the week: '0 2 * * MON' is Mondays at 02:00."
_DAY_MINUTES, _DAYS_OF_EVERY_MONTH = 24 * 60, range(1, 29)


def local_zone_name() -> str:
    try:
        return get_localzone_name() or "UTC"
    except ZoneInfoNotFoundError:
        raise Refusal("This machine's time zone is unclear. Give --timezone.") from None


def zone_named(name: str) -> tzinfo:
    if found := _zones().get(name.strip().lower()):
        return ZoneInfo(found)
    raise Refusal(f"There is no time zone {name!r}. Write it as Europe/Berlin, America/New_York or UTC.")


@dataclass(frozen=True)
class Timetable:
    typed: str
    zone: tzinfo
    cluster_zone: tzinfo

    def for_kubeflow(self, now: datetime) -> str:
        """At today's difference between the two zones."""
        cron, ahead = self._parse(now), self._cluster_is_ahead(now)
        (days, weekdays), months = self._days(cron), cron.months
        moved = [divmod(60 * hour + minute + ahead, _DAY_MINUTES) for hour in cron.hours for minute in cron.minutes]
        hours, minutes = {at // 60 for _, at in moved}, {at % 60 for _, at in moved}
        shifts = {0} if (len(days), len(months), len(weekdays)) == (31, 12, 7) else {shift for shift, _ in moved}
        shift = min(shifts)
        weekdays = {(day + shift) % 7 for day in weekdays}
        within_months = (len(days), len(months)) == (31, 12) or not shift
        if not within_months:
            within_months = all(day in _DAYS_OF_EVERY_MONTH for at in days for day in (at, at + shift))
            within_months &= len(weekdays) == 7 or len(months) == 12
            days = {day + shift for day in days}
        if len(shifts) > 1 or len(hours) * len(minutes) > len(moved) or not within_months:
            raise Refusal(
                f"No one cron says {self.typed!r} in the cluster's time zone, which is {ahead / 60:+g} hours away. "
                f"Choose another time of day, or give it in that zone with --timezone {self.cluster_zone}."
            )
        fields = ((minutes, 60), (hours, 24), (days, 31), (months, 12), (weekdays, 7))
        return " ".join(["0", *(_field(values, size) for values, size in fields)])

    def drifts(self, now: datetime) -> bool:
        """Whether a change of clocks will move the runs."""
        return len({self._cluster_is_ahead(now + timedelta(weeks=week)) for week in range(53)}) > 1

    def _days(self, cron: CronSim) -> tuple[set[int], set[int]]:
        """Of the month and of the week. If both fields name some days, Kubeflow runs on those of either."""
        days, weekdays = set(cron.days), {int(str(day)) % 7 for day in cron.weekdays}
        if not cron.day_and and (len(days) == 31 or len(weekdays) == 7):
            return set(range(1, 32)), set(range(7))
        if cron.day_and and len(days) < 31 and len(weekdays) < 7:
            raise Refusal(f"Crons differ on {self.typed!r}, which has a step in one day field and days in the other.")
        return days, weekdays

    def _cluster_is_ahead(self, at: datetime) -> int:
        cluster, own = (at.astimezone(zone).replace(tzinfo=None) for zone in (self.cluster_zone, self.zone))
        return (cluster - own) // timedelta(minutes=1)

    def _parse(self, now: datetime) -> CronSim:
        fields = _NAMED.get(self.typed.strip().lower(), self.typed).upper().replace("?", "*").split()
        if len(fields) != 5:
            raise Refusal(f"A cron has five fields, and {self.typed!r} has {len(fields)}. {_FORM}")
        if "L" in fields[2] or re.search(r"[L#]", fields[4]):
            raise Refusal(f"Kubeflow cannot schedule the last or the nth day of a month, as {self.typed!r} asks.")
        fields[4] = re.sub(r"(?<!SUN)-SUN", "-7", fields[4])
        try:
            return CronSim(" ".join(fields), now)
        except CronSimError as error:
            raise Refusal(f"{error} in the cron {self.typed!r}. {_FORM}") from None


def next_times(kubeflow_cron: str, now: datetime, number: int) -> list[datetime]:
    """`now` is in the cluster's zone."""
    return list(islice(CronSim(kubeflow_cron, now), number))


def longest_gap(kubeflow_cron: str, now: datetime) -> timedelta:
    """Between two runs that follow each other, over the next thousands."""
    times = takewhile(lambda time: time.year < now.year + 9, islice(CronSim(kubeflow_cron, now), 10_000))
    return max(later - earlier for earlier, later in pairwise([now, *times]))


def _field(values: Collection[int], size: int) -> str:
    if len(values) == size:
        return "*"
    runs = ([value for _, value in run] for _, run in groupby(enumerate(sorted(values)), lambda at: at[1] - at[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


@cache
def _zones() -> dict[str, str]:
    return {zone.lower(): zone for zone in available_timezones()}
