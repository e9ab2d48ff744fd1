"""The error that the command line shows without a traceback."""

import contextlib
from collections.abc import Iterator

import gymnasium as gym


class KitError(ValueError, gym.error.Error):
    """A mistake in a file or an option. The message names the place and the fix.

    It is one of Gymnasium's errors too, so that the scripts show it plainly when an env raises it.
    """


@contextlib.contextmanager
def trainer_errors() -> Iterator[None]:
    """Turns the trainer's refusals into the kit's."""
    import ppo_amp  # here, because the envs use this module and must not need the trainer

    try:
        yield
    except ppo_amp.UserError as error:
        raise KitError(str(error).removeprefix("--motions ")) from None
