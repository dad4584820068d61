"""Mistakes that a user can mend."""


class UserError(Exception):
    """Bad input. The command line prints the message, which names the cause, without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
