"""The error that a command shows without a traceback."""

import gymnasium as gym


class KitError(ValueError, gym.error.Error):
    """A mistake in a file or an option. The message names the place and the fix.

    It is one of Gymnasium's errors too, as the scripts' own `UserError` is, so that they need not know of it.
    """
