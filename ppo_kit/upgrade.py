"""Opens what earlier releases saved."""

import dataclasses
import json
from typing import Any

from ppo_kit.registry import read_object

# What each flag is worth to a run that was saved without it.
FORMER: dict[str, Any] = dict(scale_lr=False, env_wrappers="{}", reuse=1, kl_coef=0.0, adv_floor=0.0, std_bonus=0.0)
FORMER |= dict(stagger=False, action_bounds="auto", muon=False, value_lambda=0.0, max_std=10.0)
FORMER_AMP: dict[str, Any] = dict(disc_frames=2, mirror=False, best_by_style=False, smooth_coef=0.0)
CHANGED_TASKS = "amp_kit:Robot-v0", "amp_kit:G1-v0", "Robot-v0", "G1-v0"  # format 1 had their first edition


def upgrade(saved: dict[str, Any], agent: Any = None) -> dict[str, Any]:
    """A checkpoint or a summary.json of any release, in today's format. Its weights are ready only for an `agent`,
    since format 1 left the mapping of actions to the env's bounds."""
    if saved.get("format_version", 1) >= 2:
        return saved
    args = FORMER | (FORMER_AMP if "motions" in saved["args"] else {}) | saved["args"]
    if args.get("env_id") in CHANGED_TASKS:
        args["env_kwargs"] = with_edition(args["env_kwargs"], 1)
    saved = saved | {"format_version": 2, "args": args}
    if "run" in saved:
        run = {"env": {}, "blown_up": 0} | saved["run"]
        if run["best_return"] is None:
            del run["best_return"]
        if "last" not in run:  # only the log has it
            tags = run["train"]
            stopped_at = tags["update/epochs"] / args["update_epochs"] if tags["update/early_stopped"] else None
            run["last"] = tags["update/last_kl"], stopped_at
        kl, stopped_at, *_ = run["last"]
        saved["run"] = run | {"last": (float("nan") if kl is None else kl, stopped_at)}
    return saved | upgraded_parts(saved, agent) if agent else saved


def with_edition(env_kwargs: str, edition: Any) -> str:
    return json.dumps(read_object(env_kwargs, "--env-kwargs") | {"edition": edition})


def in_its_task(args: Any, saved: dict[str, Any]) -> Any:
    """A typed --env-kwargs replaces the saved one, but not the edition of the task that the policy was trained on."""
    if args.env_id in CHANGED_TASKS and (edition := json.loads(saved.get("env_kwargs", "{}")).get("edition")):
        return dataclasses.replace(args, env_kwargs=with_edition(args.env_kwargs, edition))
    return args


def upgraded_parts(saved: dict[str, Any], agent: Any) -> dict[str, Any]:
    """Format 1 worked these out when it used them. Written down, they keep a policy's actions as they were."""
    import torch

    def with_scales(state: dict[str, Any]) -> dict[str, Any]:
        scales = {}
        for prefix in (name.removesuffix("count") for name in state if name.endswith("count")):
            if f"{prefix}var" in state:
                var, size = state[f"{prefix}var"], 1 + state[f"{prefix}mean"].abs()
                scales[f"{prefix}scale"] = torch.where(var > (1e-6 * size).square(), (var + 1e-8).rsqrt(), 1 / size)
        return state | scales

    parts = {"agent": with_scales(saved["agent"]), "reward_scaler": with_scales(saved["reward_scaler"])}
    if "to_env.scale" in agent.state_dict():
        low, high = agent.to_env.low.cpu(), agent.to_env.high.cpu()
        if "interface" in saved["run"]:
            bounds = json.loads(saved["run"]["interface"])[1]
            low, high = (torch.tensor(bounds[side]).flatten() for side in ("low", "high"))
        is_bounded = high - low < 1e9
        parts["agent"]["to_env.center"] = torch.where(is_bounded, (high + low) / 2, 0)
        parts["agent"]["to_env.scale"] = torch.where(is_bounded, (high - low) / 2, 1)
    raw = dict(mean=torch.tensor([0.0, 1.0]), var=torch.zeros(2), count=torch.tensor(1), scale=torch.ones(2))
    parts["reward_scaler"] |= {f"raw.{name}": x for name, x in raw.items()}  # as if it had terminated: so, no shift
    parts["reward_scaler"]["peaks"] = torch.zeros(1024)
    if prior := saved.get("motion_prior"):
        units = dict(task=1.0, features=torch.ones_like(prior["norm"]["mean"]))
        parts["motion_prior"] = prior | {"norm": with_scales(prior["norm"]), "units": units}
    return parts
