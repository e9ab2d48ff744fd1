"""The env adapter and the observation groups."""

import numpy as np
import pytest
import torch
from harness import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*missing AutoresetMode")

SOURCES = {
    "single": ("Count", {}),
    "single torch": ("Count", {"use_torch": True}),
    "gymnasium next-step": ("Synced", {"mode": "NextStep"}),
    "gymnasium same-step": ("Synced", {"mode": "SameStep"}),
    "wrapped same-step": ("Synced", {"mode": "SameStep", "wrapped": True}),
    "wrapped next-step": ("Synced", {"mode": "NextStep", "wrapped": True}),
    "gymnasium without autoreset": ("Synced", {"mode": "Disabled"}),
    "torch same-step": ("Batched", {"mode": "SameStep", "final_key": "final_observation"}),
    "torch undeclared": ("Batched", {"final_key": "final_obs"}),
    "torch next-step with a partial reset": ("Batched", {"mode": "NextStep", "partial_reset": True}),
    "next-step with a single form": ("Both", {"mode": "NextStep"}),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("num_envs", [1, 4])
def test_every_step_is_a_real_transition(script, source, num_envs):
    name, kwargs = SOURCES[source]
    built = script.build(env_id=f"probes:{name}-v0", env_kwargs=kwargs, num_steps=5, num_envs=num_envs)
    first, second, episodes = script.rollout(*built), script.rollout(*built), script.Episodes()
    assert torch.cat([first.obs, second.obs])[:, -1, 0].tolist() == [0, 1, 2] * 3 + [0]
    assert torch.cat([first.final_obs, second.final_obs])[:, -1, 0].tolist() == [1, 2, 3] * 3 + [1]
    finished = torch.cat([episodes.finished(first), episodes.finished(second)])
    assert finished[:, :2].tolist() == [[3, 3]] * 3 * num_envs
    assert "success_rate" not in script.episode_means(finished)


def test_an_env_without_final_observations_warns_once_and_bootstraps_from_the_last_one(script):
    with pytest.warns(UserWarning, match=r"V\(s_t\)") as warned:
        rollout = script.rollout(*script.build(env_id="probes:Batched-v0", env_kwargs={"mode": "SameStep"}))
    assert len(warned) == 1
    assert rollout.final_obs[:6, 0, 0].tolist() == [1, 2, 2, 1, 2, 2]


def test_a_next_step_env_that_cannot_be_mended_is_refused_by_name(script):
    message = script.refusal(env_id="probes:Batched-v0", env_kwargs={"mode": "NextStep"})
    assert "probes:Batched-v0" in message and "reset_mask" in message


@pytest.mark.parametrize(
    ("kind", "flags", "actor", "critic"),
    [
        ("tuple", {}, {"0": 2, "1": 3, "2": 4}, {"0": 2, "1": 3, "2": 4}),
        ("nested", {}, {"a": 3, "b.x": 2, "b.y": 1}, {"a": 3, "b.x": 2, "b.y": 1}),
        ("nested", {"actor_obs": ("b.y", "a"), "critic_obs": ("b",)}, {"a": 3, "b.y": 1}, {"b.x": 2, "b.y": 1}),
        ("privileged", {}, {"state": 2}, {"privileged_state": 5}),
        (
            "privileged",
            {"critic_obs": ("state", "privileged_state")},
            {"state": 2},
            {"privileged_state": 5, "state": 2},
        ),
        ("actor", {}, {"actor": 2}, {"critic": 5}),
        ("camera", {"actor_obs": ("joints",), "critic_obs": ("joints",)}, {"joints": 2}, {"joints": 2}),
    ],
)
def test_observation_groups(script, kind, flags, actor, critic):
    built = script.build(env_id="probes:Shaped-v0", env_kwargs={"kind": kind}, **flags)
    groups = built[1].layout.groups
    assert [list(groups[name].items()) for name in groups] == [list(actor.items()), list(critic.items())]
    assert script.rollout(*built).actions.shape == (8, 4, 6)


def test_each_group_reads_its_own_numbers_in_sorted_order(script):
    _, envs, _ = script.build(env_id="probes:Shaped-v0", env_kwargs={"kind": "nested"}, actor_obs=("b.y", "a"))
    last = envs.envs[0].unwrapped.last
    assert_same(envs.layout.select(envs.obs[0], "actor").numpy(), np.r_[last["a"], last["b"]["y"]])
    assert_same(envs.layout.select(envs.obs[0], "critic").numpy(), np.r_[last["a"], last["b"]["x"], last["b"]["y"]])


def test_what_only_the_critic_sees_never_changes_the_action(script):
    _, envs, agent = script.build()
    changed, noise = envs.obs.clone(), torch.zeros(4, 2)
    changed[:, envs.layout.columns["critic"]] += 100
    assert_same(agent.sample(changed, noise), agent.sample(envs.obs, noise))


def test_actions_are_mapped_and_clipped_for_the_env_but_kept_raw_in_the_rollout(script):
    args, envs, agent = script.build(env_kwargs={"low": 2, "high": 6}, init_std=3.0)
    assert agent.to_env(torch.tensor([[-1.0, 0.5], [-9.0, 9.0]])).tolist() == [[2, 5], [2, 6]]
    assert script.rollout(args, envs, agent).actions.abs().max() > 2
    *_, agent = script.build(env_kwargs={"low": 0, "high": float("inf")})
    assert agent.to_env(torch.tensor([[-9.0, 9.0]])).tolist() == [[0, 10]]  # it starts one unit inside


@pytest.mark.parametrize("kwargs", [{"mode": "SameStep"}, {"mode": "NextStep"}, None])
def test_a_key_of_info_is_of_the_step_that_was_taken_also_at_an_episode_s_end(script, kwargs):
    _, envs, _ = script.build(env_id="odd_envs:VectorAim-v0" if kwargs else "odd_envs:Aim-v0", env_kwargs=kwargs or {})
    found = []
    for _ in range(21):
        envs.step(torch.zeros(4, 1))
        found.append([envs.info(key)[-1].item() for key in ("age", "at_the_end", "absent")])
    expected = [[t, 7 if t == 20 else np.nan, np.nan] for t in [*range(1, 21), 1]]
    np.testing.assert_array_equal(found, expected)
