"""The errors that users are meant to read."""


class Refusal(Exception):
    """The input or the settings cannot give a sound result. The message names the cause and, if known, the fix."""


class TooManyFailures(Refusal):
    """So many slides failed that the run does too. What was computed is stored, and still worth listing."""


def check_version(source: object, found: int, newest: int) -> None:
    """Refuses a stored file that a later release wrote."""
    if found > newest:
        raise Refusal(f"{source} has format version {found}, and this cdnet reads up to {newest}. Upgrade cdnet.")
