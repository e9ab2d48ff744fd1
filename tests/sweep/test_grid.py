import json
import os
import shutil
from argparse import ArgumentTypeError
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppo_kit.sweep import sweep
from ppo_kit.sweep.check import choose_cases
from ppo_kit.sweep.flags import Range, flag_words, grid_axis, search_axis
from ppo_kit.sweep.manifest import read_manifest, read_summary

SCRIPT = str(Path(__file__).with_name("fake_script.py"))


def command(text, script=SCRIPT):
    return ["--script", script, "--env-ids", "Task-v0", "--seeds", "1", "--out", "out", *text.split()]


def test_each_variant_runs_at_each_point_of_the_grid():
    flags = "--variant a= b=--wrapper=B --grid gamma=0.5,0.9 --grid --width=2 -- --gamma 0.1"
    assert sweep.main(command(flags)) == 0
    trained = {job.variant: read_summary(Path("out", job.name))["args"] for job in read_manifest(Path("out"))}
    assert {name: (args["wrapper"], args["gamma"], args["width"]) for name, args in trained.items()} == {
        "a gamma=0.5 width=2": (None, 0.5, 2),
        "a gamma=0.9 width=2": (None, 0.9, 2),
        "b gamma=0.5 width=2": ("B", 0.5, 2),
        "b gamma=0.9 width=2": ("B", 0.9, 2),
    }


@pytest.mark.parametrize(
    ("text", "name", "values"),
    [
        ("norm_adv=True,false", "norm_adv", [True, False]),
        ("hidden-sizes=[256, 256],32 32 32,(8,)", "hidden_sizes", [(256, 256), (32, 32, 32), (8,)]),
        ("target-kl=None, 2e-2", "target_kl", [None, 0.02]),
        ("ent-coef=-1e-3,0", "ent_coef", [-0.001, 0]),
        ('env-kwargs={"a": 1, "b": "},"},{}', "env_kwargs", ['{"a": 1, "b": "},"}', "{}"]),
    ],
)
def test_a_real_script_reads_the_values_of_a_grid_over_the_common_flags(reference, text, name, values):
    jobs = sweep.plan(sweep.parse_args([*command(""), "--grid", text, "--", "--no-norm-adv", "--hidden-sizes", "4"]))
    assert [getattr(reference.parse_args(job.flags), name) for job in jobs] == values


@given(
    st.lists(st.dictionaries(st.text(), st.text() | st.lists(st.integers())).map(json.dumps), min_size=1, unique=True)
)
def test_json_values_come_through_whole(values):
    name, found = grid_axis("env_kwargs=" + ",".join(values))
    assert [flag_words(name, value) for value in found] == [["--env-kwargs", value] for value in values]


@given(st.text("ab=,:-[]{}\"' 01.log"))
def test_any_text_is_read_or_refused_by_name(text):
    try:
        assert search_axis(f"x={text}")[0] == "x"
    except ArgumentTypeError as error:
        assert "'" in str(error) or '"' in str(error)


@given(st.floats(1e-9, 1e6), st.floats(1e-4, 1e4), st.floats(0, 1), st.booleans())
def test_a_tidied_value_is_close_and_in_range(low, stretch, share, log):
    span = Range(low, low * (1 + stretch), log)
    value = low + share * (span.high - low)
    assert low <= span.tidy(value) <= span.high
    assert abs(span.tidy(value) - value) <= 0.01 * (span.high - low)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--grid gamma", "'gamma' is not FLAG=VALUES"),
        ("--grid gamma=0.9,,0.99", "empty value"),
        ("--grid gamma=0.9,0.9", "a value twice"),
        ("--grid width=[1,2", "brackets"),
        ("--grid gamma=0.9 gamma=0.8", "--gamma is varied twice"),
        ("--grid gamma=0.9 --variant a=--gamma=0.8", "--gamma is varied twice"),
        ("--grid seed=1,2", "Use --seeds"),
        ("--grid gama=0.9", "--gama"),
        ("--grid gamma=0.9,1.5", "--gamma 1.5 is over 1"),
        ("--grid gamma=0.5,1 width=2,1", "'gamma=1 width=1'"),
        ("--grid gamma=0.5,0.6 wrapper=Fine,Absent", "no wrapper Absent"),
        ("--grid " + " ".join(f"{name}=1,2,3,4,5,6,7,8,9,10" for name in "abcdefghi"), "1,000,000,000 runs"),
        ("--search gamma=0.9:0.5 --trials 2", "the lower comes first"),
        ("--search gamma=0.0:0.5:log --trials 2", "start above 0"),
        ("--search gamma=0.5:nan --trials 2", "finite"),
        ("--search gamma=0.5 --trials 2", "is not FLAG=LOW:HIGH"),
        ("--search gamma=0:1 --trials 2", "write 0.0:1.0"),
        ("--search gamma=0.5:2 --trials 2", "--gamma 2.0 is over 1"),
        ("--search width=1.0:9.0 --trials 2", "--width"),
        ("--search seed=1:9 --trials 2", "Use --seeds"),
        ("--search gamma=0.1:0.5", "--trials"),
        ("--search gamma=0.1:0.5 --trials 2 --fresh-seeds 1", "must differ"),
        ("--search gamma=0.1:0.5 --trials 2 --grid width=1,2", "no --variant, --grid"),
    ],
)
def test_a_bad_grid_range_or_wrapper_is_named_before_anything_is_written(flags, message, capsys):
    with pytest.raises(SystemExit) as stop:
        sweep.main(command(flags))
    assert message in str(stop.value) + capsys.readouterr().err
    assert os.listdir() == []


def test_the_default_script_is_asked_too():
    with pytest.raises(SystemExit, match=r"(?s)ppo_fast.py refuses 'gamma=7'.*--gamma 7"):
        sweep.main("--env-ids Pendulum-v1 --out out --grid gamma=7,0.9".split())


def test_a_simulator_that_starts_once_in_a_process_passes_the_check():
    assert sweep.main(command("--env-ids Once-v0 --grid gamma=0.5,0.6")) == 0


def test_a_large_grid_builds_an_env_for_each_value_and_not_each_combination():
    jobs = sweep.plan(sweep.parse_args(command("--seeds 2 3 --grid a=1,2,3,4 b=1,2,3,4 c=1,2,3,4")))
    cases = choose_cases(jobs, build_envs=True)
    assert len({job.variant for job, _ in cases}) == 64 and sum(build for _, build in cases) == 10


def test_long_values_get_folders_of_their_own():
    assert sweep.main(command(f"--grid wrapper={'x' * 300}1,{'x' * 300}2")) == 0
    assert [read_summary(Path("out", job.name))["args"]["wrapper"][-1] for job in read_manifest(Path("out"))] == [
        "1",
        "2",
    ]


def test_a_sweep_goes_on_with_the_same_script_in_another_place_but_not_with_an_edited_one(capsys):
    sweep.main(command(""))
    moved = shutil.copy(SCRIPT, "fake_script.py")
    assert sweep.main(command("", moved)) == 0 and "1 finished, 0 to go" in capsys.readouterr().out
    Path(moved).write_text(Path(SCRIPT).read_text() + "# edited\n")
    with pytest.raises(SystemExit, match="was trained with"):
        sweep.main(command(""))
