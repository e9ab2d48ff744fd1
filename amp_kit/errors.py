"""The error that the command line shows without a traceback."""


class KitError(ValueError):
    """A mistake in a file or an option. The message names the place and the fix."""
