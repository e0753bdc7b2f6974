"""The one error that users are meant to read."""


class Refusal(Exception):
    """The input or the settings cannot give a sound result. The message names the cause and, if known, the fix."""
