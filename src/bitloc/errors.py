"""What bitloc raises and warns with."""


class BitlocError(ValueError):
    """A problem that the user can mend. The message names the cause and the remedy."""


class BitlocWarning(UserWarning):
    """Something about the input that the user should know; the job goes on."""
