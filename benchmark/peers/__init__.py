"""Other trainers, each run as `python -m benchmark.peers SETTINGS` and logging as our scripts do."""

import json
import sys
from dataclasses import asdict, dataclass
from importlib.util import find_spec

# The modules that each peer needs. requirements.txt, one folder up, installs them.
MODULES = {
    "sb3": ["stable_baselines3"],
    "sbx": ["sbx"],
    "rsl_rl": ["rsl_rl"],
    "rl_games": ["rl_games", "envpool"],
    "rltools": ["rltools"],
}


@dataclass(frozen=True)
class Settings:
    """One peer's run. The defaults are the fixed workload."""

    peer: str
    env_id: str
    seed: int = 1
    # The work to be done
    num_envs: int = 16
    num_steps: int = 128
    num_minibatches: int = 8
    update_epochs: int = 10
    hidden_sizes: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    init_std: float = 1.0
    algorithm: dict | None = None  # further arguments of the peer's PPO class, under its own names
    own_config: bool = False  # rl_games: take the work from the configuration that it ships, but for the envs' number
    # How to do it
    threads: int = 1
    vector_env: str = "sync"  # sync, subprocess, envpool, batched or native
    compile: bool = False  # rsl_rl and rl_games
    bf16: bool = False  # rsl_rl

    def command(self) -> list[str]:
        return [sys.executable, "-m", "benchmark.peers", json.dumps(asdict(self))]


def is_installed(*modules: str) -> bool:
    return all(map(find_spec, modules))
