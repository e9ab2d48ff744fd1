import json
import shlex
from collections import Counter
from pathlib import Path

import pytest

pytest.importorskip("optuna")

from ppo_kit.sweep import sweep  # noqa: E402
from ppo_kit.sweep.flags import Range  # noqa: E402
from ppo_kit.sweep.manifest import read_manifest  # noqa: E402
from ppo_kit.sweep.search import Search, Trial  # noqa: E402

SCRIPT = str(Path(__file__).with_name("fake_script.py"))


def search(text):
    return sweep.main(["--script", SCRIPT, "--env-ids", "Task-v0", "--workers", "2", "--out", "out", *text.split()])


def trials():
    return json.loads(Path("out/search.json").read_text())["trials"][1:]


def test_a_search_drops_poor_trials_prints_the_best_and_resumes(capsys):
    flags = "--env-ids Large-v0 --seeds 1 2 --fresh-seeds 8 9 --search gamma=0.0:1.0 --trials"
    assert search(f"{flags} 8") == 0
    *_, verdict, _, line = capsys.readouterr().out.splitlines()
    best = min(trials(), key=lambda trial: abs(trial["values"]["gamma"] - 0.7))
    assert shlex.split(line)[2:] == ["--gamma", str(best["values"]["gamma"])]
    assert f"{best['name']}, beat the default on the fresh seeds [8, 9]" in verdict

    jobs, before = read_manifest(Path("out")), trials()
    assert {job.variant for job in jobs if job.seed > 2} == {"default-fresh", f"{best['name']}-fresh"}
    runs = Counter(job.variant for job in jobs)
    assert {(trial["stopped"], runs[trial["name"]]) for trial in before} == {(True, 2), (False, 4)}

    Path("out", jobs[0].name, "summary.json").unlink()  # as if it had been cut short
    assert search(f"{flags} 9") == 0
    assert trials()[:8] == before and len(trials()) == 9
    starts = [Path("out", job.name, "log.txt").read_text().count("trained") for job in jobs]
    assert starts == [2] + [1] * (len(jobs) - 1)

    with pytest.raises(SystemExit, match="has --search .* Choose another --out"):
        search(f"{flags} 9 --search width=2:9")


def test_a_winner_that_was_only_lucky_is_shown_up_and_no_choice_is_tried_twice(capsys):
    assert search("--seeds 1 --fresh-seeds 8 9 --search lucky-seeds=0,1 --trials 5") == 0
    assert "lost to the default" in capsys.readouterr().out
    assert len(trials()) == 2


def test_a_trial_that_fails_is_listed_and_loses(capsys):
    assert search("--seeds 1 2 --fresh-seeds 8 --search wrapper=Crash,Fine --trials 2") == 0
    output = capsys.readouterr()
    assert output.out.endswith("--wrapper Fine\n") and output.err.count("it crashed") == 1


def test_a_search_whose_default_fails_gives_up():
    with pytest.raises(SystemExit, match="no answer"):
        search("--search gamma=0.0:1.0 --trials 50 -- --wrapper Crash")
    assert len(trials()) < 10


def test_proposals_close_in_on_the_best_value():
    job = Search(SCRIPT, ["Task-v0"], [1], [], {"x": Range(1, 1000, False)}, 30, [2], Path("out"))
    for number in range(30):
        job.trials.append(Trial(str(number), job.propose()))
        job.scores[str(number)] = [-abs(job.trials[-1].values["x"] - 700)]
    late = [abs(trial.values["x"] - 700) for trial in job.trials[-15:]]
    assert sum(late) / len(late) < 190  # by chance, 290 +- 50
