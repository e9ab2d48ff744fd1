"""A user's own training loops, written against the release from each script's public names. Never update these."""

import contextlib

import torch


def learn(ppo, run, agent, optimizer, rollout, rewards, metrics, args):
    if agent.actor_norm.count == 0:
        agent.update_normalizers(rollout.obs)
        return
    ppo.schedule_lr(optimizer, run.metrics, run.global_step, args)
    metrics |= ppo.update(agent, optimizer, ppo.make_batch(agent, rollout, rewards, args), args)
    agent.update_normalizers(rollout.obs)
    run.record(metrics | {"mine/reward": rewards.mean().item()})


def eager(ppo, args):
    """For ppo_continuous and ppo_amp."""
    amp = hasattr(args, "motions")
    ppo.check_args(args)
    if amp:
        ppo.check_amp_args(args)
    device = ppo.set_up_torch(args)
    with contextlib.closing(ppo.make_envs(args, args.num_envs)) as envs:
        parts = {}
        if amp:
            ppo.add_amp_group(envs, args)
            parts["motion_prior"] = prior = ppo.MotionPrior(ppo.Motions(envs, args), args, device)
        agent = ppo.Agent(envs.layout, envs.action_space, args).to(device)
        optimizer = torch.optim.Adam(ppo.parameter_groups(agent), args.learning_rate, eps=1e-5, fused=True)
        scale_rewards, episodes = ppo.RewardScaler(args.gamma, args.norm_reward).to(device), ppo.Episodes()
        ppo.check_outputs(agent, args)
        parts |= {"agent": agent, "optimizer": optimizer, "reward_scaler": scale_rewards}

        with ppo.Interrupts() as interrupts, ppo.Run(args, parts, interrupts) as run:
            envs.reset(ppo.derive_seed(args.seed, 0, run.num_updates))
            while run.has_budget:
                with interrupts.allowed():
                    rollout = ppo.collect_rollout(agent, envs, ppo.draw_noise(agent, args.num_steps, args.num_envs))
                ppo.check_finite(rollout, envs.layout, run.global_step)
                metrics = ppo.episode_means(episodes.finished(rollout))
                rewards, amp_metrics = prior.rewards(rollout, envs.layout) if amp else (rollout.rewards, {})
                rewards = scale_rewards(rewards, rollout.done)
                learn(ppo, run, agent, optimizer, rollout, rewards, metrics | amp_metrics, args)
    return run.summary


def fast(ppo, args):
    ppo.check_args(args)
    device = ppo.set_up_torch(args)
    with contextlib.ExitStack() as stack:
        rank = stack.enter_context(ppo.join_ranks(device))
        local = ppo.fit_to_machine(args, device)
        envs = stack.enter_context(contextlib.closing(ppo.make_envs(local, ppo.share_out(local)[0])))
        agent = ppo.Agent(envs.layout, envs.action_space, args).to(device)
        optimizer = ppo.FlatAdam(agent, local)
        scale_rewards, episodes = ppo.RewardScaler(args.gamma, args.norm_reward).to(device), ppo.Episodes()
        ppo.check_outputs(agent, args)
        parts = {"agent": agent, "optimizer": optimizer, "reward_scaler": scale_rewards}
        interrupts = stack.enter_context(ppo.Interrupts() if ppo.world_size() == 1 else ppo.SharedInterrupts())
        run = stack.enter_context((ppo.Follower if rank else ppo.Run)(args, parts, interrupts))

        seed = ppo.derive_seed(args.seed, 0, run.num_updates) + rank * local.num_envs
        with ppo.Workers(agent, envs, local, seed) as workers:
            with interrupts.allowed():
                optimizer.prepare(ppo.blank_batch(agent, local))
            while run.has_budget:
                with interrupts.allowed():
                    rollout = workers.collect_rollout(ppo.draw_noise(agent, args.num_steps, local.num_envs))
                ppo.check_finite(rollout, envs.layout, run.global_step)
                ours = episodes.finished(rollout).cpu(), interrupts.received
                finished, signals = zip(*ppo.gather(ours), strict=True)
                if any(signals):
                    raise KeyboardInterrupt
                metrics = ppo.episode_means(torch.cat(finished))
                learn(ppo, run, agent, optimizer, rollout, scale_rewards(rollout.rewards, rollout.done), metrics, args)
    return run.summary


LOOPS = {"ppo_continuous": eager, "ppo_fast": fast, "ppo_amp": eager}
