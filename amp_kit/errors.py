"""The error that the command line shows without a traceback."""

import gymnasium as gym


class KitError(ValueError, gym.error.Error):
    """A mistake in a file or an option. The message names the place and the fix.

    It is one of Gymnasium's errors too, so that the scripts show it plainly when an env raises it.
    """
