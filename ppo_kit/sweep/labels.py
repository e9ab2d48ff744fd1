"""Keep apart the runs that share a name but not their flags."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ppo_kit.upgrade import FORMER, FORMER_AMP

# These say which run it is, where its output goes, or what CleanRL works out from other flags.
NOT_SETTINGS = {
    *"env_id seed exp_name run_dir track capture_video export watch check edited_policy upload_model hf_entity".split(),
    *"save_model save_interval keep_checkpoints batch_size minibatch_size num_iterations".split(),
}


def settings_of(args: dict[str, Any]) -> dict[str, str]:
    """The flags that can change a result, spelled as --grid takes them."""
    return {
        name.replace("_", "-"): json.dumps(value, separators=(",", ":")) if isinstance(value, list) else str(value)
        for name, value in args.items()
        if name not in NOT_SETTINGS and not name.startswith("wandb")
    }


def completed(flags: dict[str, str], recorded: dict[str, str]) -> dict[str, str]:
    """A run's flags, with those that only other runs of its command `recorded`: it has not started, or is older."""
    former = settings_of(FORMER | FORMER_AMP) if flags else {}
    return {name: former.get(name, value) for name, value in recorded.items()} | flags


def varying(flags: Iterable[dict[str, str]]) -> list[str]:
    """The flags that differ between the runs, or that only some have. A run that has recorded none says nothing."""
    known = [each for each in flags if each]
    names = dict.fromkeys(name for each in known for name in each)
    return [name for name in names if len({each.get(name) for each in known}) > 1]


def tell_apart(runs: list[tuple[str, str, dict[str, str]]]) -> list[str]:
    """A label for each (env, variant, flags): the variant, then the flags in which its runs on any one env differ."""
    groups = defaultdict(list)
    for env_id, variant, flags in runs:
        groups[env_id, variant].append(flags)
    telling: dict[str, dict[str, None]] = defaultdict(dict)
    for (_, variant), group in groups.items():
        telling[variant] |= dict.fromkeys(varying(group))
    return [
        " ".join([variant, *(f"{name}={flags[name]}" for name in telling[variant] if name in flags)])
        for _, variant, flags in runs
    ]
