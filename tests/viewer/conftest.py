from tests.flows.conftest import browser  # noqa: F401
from tests.prediction.conftest import study  # noqa: F401
