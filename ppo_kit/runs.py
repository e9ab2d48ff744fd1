"""Stands around a script's `Run` and its --evaluate, with all that the script can do without."""

import contextlib
import copy
import os
import shlex
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ppo_kit import checkpoints, checkup, env_state, export, memory, policy, ranks, video
from ppo_kit.errors import KitError
from ppo_kit.files import check_writable, write_file
from ppo_kit.flags import export_path, of_task, of_unsaved_run, read_summary
from ppo_kit.script import Script
from ppo_kit.streams import Signals, guarded_output

# Flags that only some scripts have, and the value at which the others do the same.
NEUTRAL = {"env_backend": "gymnasium", "style_weight": 0}
ADVICE = "If you mean to play this script's policy with those weights, add --edited-policy."


@contextlib.contextmanager
def attend(names: dict[str, Any], run: Any, envs: Any) -> Iterator[Any]:
    """In place of `with run`."""
    script, args = Script(names), run.args
    envs = vars(envs).get("share", envs)  # of workers' envs, those that are here
    memory.check(args, len(envs.layout.keys), next(run.parts["agent"].parameters()).is_cuda)
    checkup.check_env(script, envs, args)
    with Signals(wait=ranks.world_size() > 1) as signals, guarded_output(), contextlib.ExitStack() as stack:
        attended = AttendedRun(script, run, envs, signals)
        stack.push(attended.say_what_next)
        try:
            if ranks.rank() == 0:
                attended.begin(stack)
            ranks.follow_rank_0(attended, script)
            yield attended if ranks.rank() == 0 else ranks.Follower(run, signals)
            if ranks.rank() == 0 and args.export and run.last_move and not args.check:
                export.write(attended.agent, export_path(args, run.folder), run.record.get("deployment", {}))
        except Exception:
            signals.leave_if_asked()  # an env may turn the exit into an error of its own
            raise
        finally:
            signals.wait = True


class AttendedRun:
    """A `Run`, and around each of its steps the env's state, timing, warnings, W&B and video."""

    def __init__(self, script: Any, run: Any, envs: Any, signals: Signals) -> None:
        self.script, self.run, self.envs, self.signals = script, run, envs, signals
        self.args, self.agent = run.args, run.parts["agent"]
        self.tracker: Any = None
        self.filming, self.has_warned = 0.0, False
        self.exact_obs: list[np.ndarray] = []
        self.unseen: list[Any] = []
        self.is_entered, write = False, run.write

        def write_if_finite(names: list[str], *rest: Any, **news: float) -> None:
            """A script's snapshot gets the spaces, and replaces no checkpoint if it is not finite."""
            run.snapshot["spaces"] = checkpoints.spaces_of(self.agent)
            checkpoints.check_finite(run.snapshot, list(run.parts) if names else [])
            write(names, *rest, **news)

        run.write = write_if_finite

    def __getattr__(self, name: str) -> Any:
        return getattr(self.run, name)

    @property
    def has_budget(self) -> bool:
        self.lap = time.perf_counter()  # the loop asks before each rollout
        return not self.run.finished and self.run.has_budget

    def begin(self, stack: contextlib.ExitStack) -> None:
        script, run, args = self.script, self.run, self.args
        checkup.check_outputs(script, self.agent, args)
        check_writable(run.folder / "latest.pt")
        if args.checkpoint and run.folder.resolve() == Path(args.checkpoint).resolve().parent:
            raise KitError(f"--run-dir {args.run_dir} holds --checkpoint. Name another, or drop --checkpoint.")
        path, run.summary = script.starting_point(args), read_summary(run.folder)
        saved, is_own = script.load_checkpoint(path) if path else {}, path == run.folder / "latest.pt"
        was_finished = run.summary.get("status") == "finished"
        if is_own or was_finished:
            self.compare_runs(saved if is_own else {"args": of_unsaved_run(args)})
        if saved:
            compare_scripts(script, saved["args"], args, path)
            run.env_state = saved["run"]["env"] if args.env_id == saved["args"]["env_id"] else {}
            env_state.load(self.envs, run.env_state)

        steps = saved["global_step"] if is_own else run.summary.get("global_step", 0)
        is_over = was_finished and steps + args.batch_size > args.total_timesteps
        if was_finished and not is_own and (not is_over or args.export not in (None, run.summary["args"]["export"])):
            raise KitError(
                f"--run-dir {run.folder} holds a run, but no latest.pt. A copy of best.pt can take its place."
            )
        run.finished = is_over or args.check
        if path and (is_own or not is_over):  # a trial, so that nothing is written if it fails
            run.load(path, is_own)
            policy.compare(
                self.agent, saved, path, ADVICE if is_over and args.export and not args.edited_policy else None
            )
            policy.compare_deployment(saved, path, policy.deployment(self.envs, args))
        if not run.finished:
            stack.enter_context(run)
            self.start_records(stack)
        if is_over:
            print(f"The run in {run.folder} is finished." + " Raise --total-timesteps to go on." * is_own)

    def compare_runs(self, saved: dict[str, Any]) -> None:
        """Refuse the changes that would make this another run, and print the others."""
        script, args, folder = self.script, self.args, self.run.folder
        self.run.take_snapshot()
        if saved.keys() - {"spaces", *self.run.snapshot}:
            owner = saved["run"].get("script", "another script")
            raise KitError(f"The run in {folder} is {owner}'s. Resume it with that, or use a new --run-dir.")
        fixed = script.NETWORK_FLAGS + script.RUN_FLAGS + ["checkpoint"] * bool(args.checkpoint)
        for name, before in saved["args"].items():
            if name not in ("run_dir", "renew") and (now := getattr(args, name, before)) != before:
                is_same = script.is_same(name, before, now)
                before, now = script.flag(name, before), script.flag(name, now)
                if name in fixed and not is_same:
                    raise KitError(f"The run in {folder} was made with {before}, not {now}. Use a new --run-dir.")
                print(f"Changed: {before} is now {now}")

    def start_records(self, stack: contextlib.ExitStack) -> None:
        run = self.run
        self.is_entered = True
        print(*(f"{name}: {size}" for name, size in checkpoints.spaces_of(self.agent).items()), sep="\n")
        if introduction := getattr(list(env_state.layers(self.envs.envs[:1]))[-1], "introduction", None):
            print(introduction)
        if carried := [
            self.script.flag(name, x) for name, x in of_task(self.args).items() if vars(self.args)[name] == x
        ]:
            print("The task's own flags:", *carried)
        source, kept = Path(self.script.__file__).read_bytes(), run.folder / Path(self.script.__file__).name
        if kept.exists() and kept.read_bytes() != source:  # edited since the run began: keep both
            kept = kept.with_stem(f"{kept.stem}_from_step_{run.global_step}")
        write_file(kept, source)
        packages = [sys.modules[name] for name in ("torch", "gymnasium", "numpy", "mujoco") if name in sys.modules]
        versions = {"python": sys.version.split()[0]} | {each.__name__: str(each.__version__) for each in packages}
        run.record = run.record | {"versions": versions, "script": kept.name}
        self.described = dict(
            interface=policy.interface(self.agent), deployment=policy.deployment(self.envs, self.args)
        )
        run.write([])
        if self.args.track:
            from ppo_kit.tracking import Tracker

            self.tracker = stack.enter_context(Tracker(self.args, run.folder, run.record["run_id"]))

    def say_what_next(self, kind: type | None, *_: object) -> None:
        run, best = self.run, self.run.folder / "best.pt"
        if self.is_entered and run.summary["status"] == "interrupted":
            print(f"To go on, add: --run-dir {shlex.quote(str(run.folder))}")
        elif self.is_entered and not kind and best.exists():
            command = shlex.join([self.script.__file__.removeprefix(os.getcwd() + os.sep), "--checkpoint", str(best)])
            print(f"To play it, with --watch or --capture-video if you like:\npython {command} --evaluate")

    def track(self, metrics: dict[str, Any]) -> None:
        if self.tracker:
            self.tracker.log(metrics, self.run.global_step)

    def end_rollout(self, rollout: Any) -> Any:
        ranks.stop_together(self.signals)
        where, blown_up = (
            f"of the rollout that began at global step {self.run.global_step}",
            self.run.record["blown_up"],
        )
        try:
            rollout = self.run.end_rollout(rollout)
        except self.script.UserError as error:
            raise KitError(f"{error} {checkup.find_nan(rollout, self.envs.layout)} {where}.") from None
        if self.run.record["blown_up"] and not blown_up:
            warnings.warn("The env has ended an episode with a NaN. charts/blown_up counts those.", stacklevel=1)
        if sum(map(len, self.exact_obs)) < 4 and hasattr(self.envs, "exact_obs"):  # with few envs, over a few rollouts
            self.exact_obs.append(self.envs.exact_obs[:256])
            if sum(map(len, self.exact_obs)) >= 4:
                checkup.check_precision(np.concatenate(self.exact_obs), self.envs.layout)
        self.unseen = [*self.unseen[-1:], rollout]
        self.example_obs, self.collected = self.envs.layout.select(rollout.obs[-1, :8], "actor"), time.perf_counter()
        return rollout

    def warn_of_spikes(self) -> None:
        """Once the normalizers know the rollouts, and so what is usual."""
        for rollout in self.unseen:
            if not self.has_warned and (spike := checkup.find_spike(rollout, self.run.parts)):
                self.has_warned, where = True, f"of the rollout that began at global step {self.run.global_step}"
                warnings.warn(f"{spike} {where}. Normalizers clip such spikes and leave them out.", stacklevel=1)
        self.unseen = []

    def end_update(self, move: Any, metrics: dict[str, float]) -> None:
        run = self.run
        self.warn_of_spikes()
        metrics = metrics | {
            "time/rollout": self.collected - self.lap,
            "time/update": time.perf_counter() - self.collected,
        }
        run.record |= self.described | {"example": policy.example(self.agent, self.example_obs)}
        run.env_state = env_state.save(self.envs)
        run.end_update(move, metrics)
        self.track(metrics | {"charts/SPS": run.record["sps"], "charts/blown_up": run.record["blown_up"]})

    def keep_if_best(self, result: dict[str, float], scores: dict[str, float] | None = None) -> None:
        run, began = self.run, time.perf_counter()
        if run.env_state and (run.folder / "best.pt").exists():
            self.score_the_best_again(bool(scores))
        run.keep_if_best(result, scores)
        self.track({f"eval/{name}": x for name, x in (result | (scores or {})).items() if name != "episodes"})
        if self.args.capture_video and (not run.has_budget or self.filming < (began - run.started) / 20):
            path = (
                run.folder / "videos" / f"step_{run.global_step}.mp4"
            )  # until the last, they get a twentieth of the time
            write_file(path, video.film(self.script, self.agent, self.args, run.env_state))
            self.track({"video": path})
            self.filming += time.perf_counter() - began

    def score_the_best_again(self, with_style: bool) -> None:
        """A score from another level of a curriculum says nothing about this one."""
        script, run, best = self.script, self.run, copy.deepcopy(self.agent)
        best.load_state_dict(script.load_checkpoint(run.folder / "best.pt", best)["agent"])
        if with_style:
            score = script.evaluate_with_style(best, run.parts["motion_prior"], self.args, run.env_state)[1]["score"]
        else:
            score = script.evaluate(best, self.args, run.env_state).get("episodic_return", run.record["best_return"])
        run.record["best_return"] = run.snapshot["run"]["best_return"] = score


def compare_scripts(script: Any, saved: dict[str, Any], args: Any, path: Path) -> None:
    for name, neutral in NEUTRAL.items():
        if not hasattr(args, name) and saved.get(name, neutral) != neutral:
            problem = f"{path} has {script.flag(name, saved[name])}, which this script lacks."
            if name == "env_backend":
                raise KitError(f"{problem} Use ppo_fast.py.")
            if not args.evaluate:
                warnings.warn(problem, stacklevel=1)


def as_trained(saved: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """The deployment of training, and from the env such keys as an earlier release did not save."""
    then = saved["run"].get("deployment", {})
    return then and now | then


def show(names: dict[str, Any], agent: Any, envs: Any, saved: dict[str, Any], args: Any) -> dict[str, float]:
    """--evaluate, for an agent that has been loaded from `saved`."""
    script, path = Script(names), Path(args.checkpoint)
    state = saved["run"]["env"] if args.env_id == saved["args"]["env_id"] else {}
    compare_scripts(script, saved["args"], args, path)
    policy.compare(agent, saved, path, None if args.edited_policy else ADVICE)
    env_state.load(envs, state)
    policy.compare_deployment(saved, path, deployment := policy.deployment(envs, args))
    checkup.check_outputs(script, agent, args)
    if args.watch:
        video.check_window(envs.envs[0])
    if args.check:
        return {}
    if args.capture_video:
        film = Path(args.run_dir or path.parent, "videos", f"evaluate_{time.time_ns()}.mp4")
        write_file(film, video.film(script, agent, args, state))
        print(f"Video: {film}")
    if args.export:
        export.write(agent, export_path(args, Path(args.run_dir or path.parent)), as_trained(saved, deployment))
    if args.watch:
        video.watch(script, agent, args, state)
    return script.evaluate(agent, args, state)
