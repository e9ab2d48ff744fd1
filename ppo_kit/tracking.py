"""--track: Weights & Biases."""

import contextlib
import warnings
from pathlib import Path
from typing import Any

import wandb

from ppo_kit.errors import KitError


class Tracker(contextlib.AbstractContextManager):
    """If W&B fails in mid-run, training goes on without it."""

    def __init__(self, args: Any, folder: Path, run_id: str) -> None:
        names = dict(project=args.wandb_project_name, entity=args.wandb_entity, group=args.wandb_group)
        self.has_failed = False
        try:
            self.run = wandb.init(
                **names, name=folder.resolve().name, id=run_id, resume="allow", dir=folder, config=vars(args)
            )
            self.run.define_metric("*", step_metric="global_step")  # W&B's own step cannot go back on resume
        except Exception as error:
            raise KitError(f"--track: {error}. Run `wandb login`, or set WANDB_MODE=offline.") from None

    def log(self, metrics: dict[str, Any], global_step: int) -> None:
        """A path stands for a video."""
        try:
            if not self.has_failed:
                data = {k: wandb.Video(str(x), format="mp4") if isinstance(x, Path) else x for k, x in metrics.items()}
                self.run.log(data | {"global_step": global_step})
        except Exception as error:
            warnings.warn(f"W&B failed, and training goes on without it: {error}", stacklevel=1)
            self.has_failed = True

    def __exit__(self, kind: type | None, *_: object) -> None:
        with contextlib.suppress(Exception):  # the results are on disk
            self.run.finish(exit_code=int(bool(kind and issubclass(kind, Exception))))
