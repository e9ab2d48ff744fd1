"""Opens what earlier releases saved. It needs no torch."""

from typing import Any

# What each flag is worth to a run that was saved without it.
FORMER: dict[str, Any] = dict(scale_lr=False, env_wrappers="{}", reuse=1, kl_coef=0.0, adv_floor=0.0, std_bonus=0.0)
FORMER_AMP: dict[str, Any] = dict(disc_frames=2, mirror=False, best_by_style=False, smooth_coef=0.0)


def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint or a summary.json of any release, in today's format."""
    if saved.get("format_version", 1) >= 2:
        return saved
    args = FORMER | (FORMER_AMP if "motions" in saved["args"] else {}) | saved["args"]
    saved = saved | {"format_version": 2, "args": args}
    if "run" in saved:
        run = {"env": {}} | saved["run"]
        if run["best_return"] is None:
            del run["best_return"]
        if "last" not in run:  # only the log has it
            tags = run["train"]
            stopped_at = tags["update/epochs"] / args["update_epochs"] if tags["update/early_stopped"] else None
            run["last"] = tags["update/last_kl"], stopped_at
        kl, stopped_at, *_ = run["last"]
        saved["run"] = run | {"last": (float("nan") if kl is None else kl, stopped_at)}
    return saved
