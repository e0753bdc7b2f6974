import pytest

from cdnet.statistics.estimate import Estimate


@pytest.mark.parametrize(
    ("numbers", "text"),
    [
        ((), "undefined"),
        ((0.9, 0.8, 1.0), "0.900 (95% CI 0.800–1.000)"),
        ((0.0, -0.02, 0.02), "0.000 (95% CI -0.020 to 0.020)"),
        ((12.34, 9.87, 15.0), "12.3 (95% CI 9.9–15.0)"),
        ((1234.4, 1100.2, 1400.9), "1234 (95% CI 1100–1401)"),
        ((0.00004, 0.00003, 0.00005), "0.0000400 (95% CI 0.0000300–0.0000500)"),
    ],
)
def test_an_estimate_shows_as_many_decimals_as_its_size_needs(numbers, text):
    assert str(Estimate(*numbers)) == text
