from datetime import UTC, datetime, timedelta
from itertools import islice

import pytest
from cronsim import CronSim
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from cdnet.cluster.cron import Timetable, longest_gap, next_times, zone_named
from cdnet.errors import Refusal

WINTER, SUMMER = datetime(2027, 1, 10, tzinfo=UTC), datetime(2027, 7, 10, tzinfo=UTC)


def translated(typed, zone="UTC", now=WINTER, cluster="UTC"):
    return Timetable(typed, zone_named(zone), zone_named(cluster)).for_kubeflow(now)


@pytest.mark.parametrize(
    ("typed", "zone", "expected"),
    [
        ("0 2 * * *", "UTC", "0 0 2 * * *"),
        ("  30\t4 * * 7 ", "utc", "0 30 4 * * 0"),
        ("0 2 * * mon-fri", "UTC", "0 0 2 * * 1-5"),
        ("0 2 ? * FRI-SUN", "UTC", "0 0 2 * * 0,5-6"),
        ("0 2 * * 1-7", "UTC", "0 0 2 * * *"),
        ("0 2 1 * MON", "UTC", "0 0 2 1 * 1"),
        ("0 2 1-31 * MON", "UTC", "0 0 2 * * *"),
        ("0 */6 * jan,JUL *", "UTC", "0 0 0,6,12,18 * 1,7 *"),
        ("@Weekly", "UTC", "0 0 0 * * 0"),
        ("0 2 * * MON", "Asia/Tokyo", "0 0 17 * * 0"),
        ("0 22 * * SAT", "america/los_angeles", "0 0 6 * * 0"),
        ("0 2 15 * *", "Asia/Kolkata", "0 30 20 14 * *"),
        ("0 0,12 * * *", "Europe/Berlin", "0 0 11,23 * * *"),
    ],
)
def test_a_cron_is_translated(typed, zone, expected):
    assert translated(typed, zone) == expected


@pytest.mark.parametrize(
    ("typed", "zone", "cause"),
    [
        ("0 0 2 * * *", "UTC", "has 6"),
        ("nightly", "UTC", "has 1"),
        ("0 24 * * *", "UTC", "Bad hour"),
        ("0 2 * * 8", "UTC", "Bad day-of-week"),
        ("0 2 30 FEB *", "UTC", "Bad day-of-month"),
        ("0 2 L * *", "UTC", "the last or the nth"),
        ("0 2 * * 1#2", "UTC", "the last or the nth"),
        ("0 2 */2 * MON", "UTC", "read in different ways"),
        ("@monthly", "Europe/Berlin", "--timezone UTC"),
        ("0 0,12 * * MON", "Europe/Berlin", "--timezone UTC"),
        ("0 2 * * *", "Berlin", "no time zone 'Berlin'"),
    ],
)
def test_what_kubeflow_would_misread_is_refused(typed, zone, cause):
    with pytest.raises(Refusal, match=cause):
        translated(typed, zone)


def test_summer_time_is_followed_today_and_noticed_for_later():
    berlin = zone_named("Europe/Berlin")
    assert [translated("0 4 * * *", "Europe/Berlin", now) for now in (WINTER, SUMMER)] == ["0 0 3 * * *", "0 0 2 * * *"]
    assert Timetable("0 4 * * *", berlin, UTC).drifts(WINTER)
    assert not Timetable("0 4 * * *", berlin, zone_named("Europe/Paris")).drifts(WINTER)
    assert translated("@monthly", "Europe/Berlin", cluster="Europe/Berlin") == "0 0 0 1 * *"


def test_the_longest_gap_spans_the_weekend():
    assert longest_gap(translated("0 * * * 1-5"), WINTER) == timedelta(hours=49)
    assert longest_gap(translated("@yearly"), WINTER) == timedelta(days=366)


def field(low, high):
    listed = st.sets(st.integers(low, high), min_size=1, max_size=2).map(lambda values: ",".join(map(str, values)))
    return st.one_of(st.just("*"), listed, st.just(f"{low + 1}-{high - 1}/2"))


@settings(max_examples=100)
@given(
    st.tuples(field(0, 59), field(0, 23), field(1, 31), field(1, 12), field(0, 7)).map(" ".join),
    st.sampled_from(["UTC", "Asia/Tokyo", "Asia/Kathmandu", "Pacific/Honolulu", "Pacific/Kiritimati"]),
    st.sampled_from(["UTC", "Pacific/Pago_Pago"]),
)
def test_an_accepted_cron_fires_at_the_times_that_were_typed(typed, zone, cluster):
    try:
        cron = translated(typed, zone, cluster=cluster)
    except Refusal:
        reject()
    meant = list(islice(CronSim(typed, WINTER.astimezone(zone_named(zone))), 30))
    assert next_times(cron, WINTER.astimezone(zone_named(cluster)), 30) == meant
    assert "7" not in cron.split()[5]
