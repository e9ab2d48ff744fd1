"""Short runs of edited scripts."""

from harness import saved

SHORT = dict(learning_rate=0.01, total_timesteps=192)


def weights(script, folder, **flags):
    script.train(**SHORT | flags, run_dir=folder)
    return saved(f"{folder}/latest.pt")["agent"]


def assert_differ(ours, theirs):
    assert max((ours[name] - theirs[name]).abs().max() for name in {"actor.0.weight", "log_std"} & set(ours)) > 1e-3


def slow_path_notes(capfd):
    return [line for line in capfd.readouterr().err.splitlines() if "runs eager" in line or "which torch runs" in line]
