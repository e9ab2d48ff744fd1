"""Search for good flags: Optuna proposes trials, they race seed by seed, and the best is tried on fresh seeds.

A trial is a variant of the sweep. Scores are worked out afresh from the runs' folders, because each new run can move
a task's scale. So search.json holds only what was proposed and what was stopped, and Optuna keeps no database.
"""

import json
import math
import shlex
import statistics
import sysconfig
from dataclasses import asdict, dataclass, field
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from ppo_kit.sweep.flags import Range, Value, flag_words
from ppo_kit.sweep.manifest import Job, is_finished, record, write_whole
from ppo_kit.sweep.ranking import interquartile_mean, normalized_scores, rank, task_scales
from ppo_kit.sweep.report import group_runs, ranking_table, results_table
from ppo_kit.sweep.runs import Run, load_run
from ppo_kit.sweep.workers import Workers

STATE = "search.json"
RIVALS = 4  # a trial is stopped only once this many others have come as far


@dataclass
class Trial:
    name: str
    values: dict[str, Value] = field(default_factory=dict)
    stopped: bool = False


def distribution(axis: Range | list[str]) -> BaseDistribution:
    if not isinstance(axis, Range):
        return CategoricalDistribution(axis)
    if isinstance(axis.low, int):
        return IntDistribution(axis.low, int(axis.high), log=axis.log)
    return FloatDistribution(axis.low, axis.high, log=axis.log)


def landmarks(axis: Range | list[str]) -> list[Value]:
    """Values that stand for the whole axis. The one between the ends shows up a flag that takes only whole numbers."""
    if not isinstance(axis, Range):
        return list(axis)
    return [axis.low, axis.high, axis.tidy(axis.low + (axis.high - axis.low) / math.e)]


@dataclass
class Search:
    script: str
    env_ids: list[str]
    seeds: list[int]
    flags: list[str]
    space: dict[str, Range | list[str]]
    budget: int
    fresh_seeds: list[int]
    out: Path

    def __post_init__(self) -> None:
        self.trials = [Trial("default")]  # the flags after `--` alone: what the others have to beat
        self.runs: dict[str, Run] = {}  # by folder name: those that have finished, or have failed since we started
        self.started: set[str] = set()
        self.scores: dict[str, list[float]] = {}  # by trial: its score on the first seed, on the first two, ...

    def jobs(self, trial: Trial, seeds: list[int], suffix: str = "") -> list[Job]:
        flags = self.flags + [word for name, value in trial.values.items() for word in flag_words(name, value)]
        return [Job(self.script, env, trial.name + suffix, seed, flags) for seed in seeds for env in self.env_ids]

    def samples(self) -> list[Job]:
        """Jobs for the script to check: the default, and each axis on its own."""
        trials = [Trial(f"{k}={v}", {k: v}) for k, axis in self.space.items() for v in landmarks(axis)]
        default = self.jobs(self.trials[0], self.seeds + self.fresh_seeds)
        return default + [job for trial in trials for job in self.jobs(trial, self.seeds[:1])]

    # The state on disk

    def question(self) -> dict[str, object]:
        space = {name: str(axis) for name, axis in self.space.items()}
        asked = {"--env-ids": self.env_ids, "--seeds": self.seeds, "--search": space, "flags": self.flags}
        return asked | {"--script": Path(self.script).stem}

    def save(self) -> None:
        write_whole(self.out / STATE, json.dumps(self.question() | {"trials": list(map(asdict, self.trials))}))

    def resume(self) -> None:
        path = self.out / STATE
        if path.exists():
            try:
                saved = json.loads(path.read_bytes())
                self.trials = [Trial(**entry) for entry in saved["trials"]]
            except (ValueError, TypeError, KeyError) as error:
                raise SystemExit(f"error: {path} is not a search's list of trials: {error}") from None
            for name, now in self.question().items():
                if saved.get(name) != now:
                    raise SystemExit(f"error: {path} has {name} {saved.get(name)}, not {now}. Choose another --out.")
        record([job for trial in self.trials for job in self.jobs(trial, self.seeds[:1])], self.out)
        self.save()
        jobs = [job for trial in self.trials for job in self.jobs(trial, self.seeds)]
        self.collect([job for job in jobs if is_finished(self.out / job.name)])

    # The race

    def collect(self, jobs: list[Job]) -> None:
        """Read the runs that have ended, and score every trial again. A failed run scores minus infinity."""
        self.runs |= {job.name: load_run(self.out / job.name, job, job.variant) for job in jobs}
        scales = task_scales(list(self.runs.values()))
        for trial in self.trials:
            self.scores[trial.name], runs = [], []
            for seed in self.seeds:
                names = [job.name for job in self.jobs(trial, [seed])]
                if not all(name in self.runs for name in names):
                    break
                runs += [self.runs[name] for name in names]
                scores = normalized_scores(runs, scales)
                is_whole = sum(map(len, scores)) == len(runs)
                self.scores[trial.name].append(float(interquartile_mean(scores)) if is_whole else -math.inf)

    def is_hopeless(self, trial: Trial) -> bool:
        """Whether it is below the median of the other trials on the seeds that it has had."""
        count = len(self.scores[trial.name])
        rivals = [
            scores[count - 1] for name, scores in self.scores.items() if name != trial.name and len(scores) >= count
        ]
        return bool(trial.values) and len(rivals) >= RIVALS and self.scores[trial.name][-1] < statistics.median(rivals)

    def next_job(self, pool: Workers) -> Job | None:
        """A run of the oldest trial that can go on, or else of a new trial. None: wait for those that are running."""
        for trial in self.trials:
            scores = self.scores.get(trial.name, [])
            if -math.inf in scores and not trial.values:
                return None
            if trial.stopped or -math.inf in scores or len(scores) == len(self.seeds):
                continue
            jobs = self.jobs(trial, [self.seeds[len(scores)]])
            if scores and not any((self.out / job.name).exists() for job in jobs) and self.is_hopeless(trial):
                trial.stopped = True
                self.save()
                pool.total -= len(self.jobs(trial, self.seeds[len(scores) :]))
                pool.say(f"dropped {trial.name}: below the median after {len(scores)} of {len(self.seeds)} seeds")
            elif waiting := [job for job in jobs if job.name not in self.runs and job.name not in self.started]:
                record(waiting, self.out)
                self.started.add(waiting[0].name)
                return waiting[0]
        if len(self.trials) > self.budget or not (values := self.propose()):
            return None
        self.trials.append(Trial(f"trial-{len(self.trials)}", values))
        self.save()
        pool.say(f"{self.trials[-1].name} of {self.budget}: " + " ".join(f"{k}={v}" for k, v in values.items()))
        return self.next_job(pool)

    def propose(self) -> dict[str, Value] | None:
        """Values that no trial has had; None if there seem to be none left."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        space = {name: distribution(axis) for name, axis in self.space.items()}
        seed = len(self.trials)
        guided = optuna.create_study(
            direction="maximize", sampler=optuna.samplers.TPESampler(n_startup_trials=8, seed=seed)
        )
        for trial in self.trials[1:]:
            if scores := self.scores.get(trial.name):
                guided.add_trial(optuna.trial.create_trial(params=trial.values, distributions=space, value=scores[-1]))
        blind = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        for study in [guided] + [blind] * 200:
            values = study.ask(space).params
            values |= {name: axis.tidy(values[name]) for name, axis in self.space.items() if isinstance(axis, Range)}
            if all(values != trial.values for trial in self.trials):
                return values
        return None

    def race(self, pool: Workers) -> None:
        while True:
            if pool.has_room and (job := self.next_job(pool)):
                pool.start(job)
            elif pool.running:
                self.collect(pool.wait())
            else:
                return

    # The answer

    def best(self) -> Trial | None:
        """Of the trials that had every seed. None if they all failed, or the default did."""
        final = {name: s[-1] for name, s in self.scores.items() if len(s) == len(self.seeds) and s[-1] > -math.inf}
        finishers = [trial for trial in self.trials[1:] if trial.name in final and "default" in final]
        return max(finishers, key=lambda trial: final[trial.name], default=None)

    def verdict(self, best: Trial, jobs: list[Job]) -> str:
        groups = group_runs([load_run(self.out / job.name, job, job.variant) for job in jobs])
        runs = [run for group in groups.values() for run in group]
        baseline = jobs[0].variant
        standings = rank(runs, task_scales(runs + list(self.runs.values())), baseline)
        low, high = next((s.beats_baseline[1:] for s in standings if s.beats_baseline), (math.nan, math.nan))
        outcome = "beat" if low > 0.5 else "lost to" if high < 0.5 else "cannot be told from"
        job = self.jobs(best, self.seeds)[0]
        env = ["--env-id", job.env_id] if len(self.env_ids) == 1 else []
        is_installed = Path(self.script).resolve() == Path(sysconfig.get_path("purelib"), "ppo_fast.py").resolve()
        program = ["ppo-fast"] if is_installed else ["python", self.script]
        return "\n" + "\n\n".join([
            results_table(groups),
            ranking_table(standings, baseline),
            f"The best trial, {best.name}, {outcome} the default on the fresh seeds {self.fresh_seeds}:",
            shlex.join([*program, *env, *job.flags]),
        ])  # fmt: skip

    def run(self, workers: int | None) -> int:
        """Search, or go on searching, and return the exit status. Trials may fail: that is a finding."""
        self.resume()
        for name, axis in self.space.items():
            print(f"Searching --{name}: {axis if isinstance(axis, Range) else ', '.join(axis)}", flush=True)
        live = max(self.budget + 1, len(self.trials)) - sum(trial.stopped for trial in self.trials)
        done = sum(job.name in self.runs for t in self.trials if not t.stopped for job in self.jobs(t, self.seeds))
        planned = (live * len(self.seeds) + 2 * len(self.fresh_seeds)) * len(self.env_ids)
        with Workers(self.out, workers, planned - done) as pool:
            self.race(pool)
            if best := None if pool.stopped_by else self.best():
                fresh = [job for t in (self.trials[0], best) for job in self.jobs(t, self.fresh_seeds, "-fresh")]
                record(fresh, self.out)
                pool.run([job for job in fresh if not is_finished(self.out / job.name)])
        if pool.stopped_by:
            return pool.exit_status
        if not best or not all(is_finished(self.out / job.name) for job in fresh):
            raise SystemExit("error: the search has no answer, because runs that it needs failed or logged no return.")
        print(self.verdict(best, fresh))
        return 0
