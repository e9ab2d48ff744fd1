"""rl_games on EnvPool, with the configuration that its package ships for the task."""

from importlib.resources import files
from typing import Any

import yaml
from rl_games.common.algo_observer import AlgoObserver
from rl_games.torch_runner import Runner

from benchmark.peers import Settings
from benchmark.peers.progress import Progress


class Observer(AlgoObserver):
    def after_init(self, algo: Any) -> None:
        self.algo, self.progress = algo, Progress(algo.num_actors, algo.horizon_length)

    def process_infos(self, infos: Any, done_indices: Any) -> None:
        self.progress.step(self.algo.current_rewards[done_indices].flatten().tolist())


def train(settings: Settings) -> None:
    task = settings.env_id.partition("-")[0].lower()
    document = yaml.safe_load((files("rl_games") / "configs" / "mujoco" / f"{task}_envpool.yaml").read_text())
    document["params"] |= {"seed": settings.seed, "torch_threads": settings.threads}
    document["params"]["config"] |= {
        "device": "cpu",
        "torch_compile": settings.compile,
        "num_actors": settings.num_envs,
        "env_config": {"env_name": settings.env_id, "env_type": "gymnasium", "seed": 1000 * settings.seed},
    }
    if not settings.own_config:
        network = document["params"]["network"]
        network["separate"] = True
        network["mlp"] |= {"units": list(settings.hidden_sizes), "activation": settings.activation}
        document["params"]["config"] |= {
            "horizon_length": settings.num_steps,
            "minibatch_size": settings.num_envs * settings.num_steps // settings.num_minibatches,
            "mini_epochs": settings.update_epochs,
            "max_epochs": 10**9,
        }
    runner = Runner(Observer())
    runner.load(document)
    runner.run({"train": True})
