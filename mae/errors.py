"""The failures that are reported in a line or two, with no traceback."""


class RunError(Exception):
    """The job cannot go on, for a cause that the message names."""

    exit_status = 1


class UserError(RunError):
    """A mistake in the command, the settings or the data. The message names the cause and the mend."""

    exit_status = 2


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
