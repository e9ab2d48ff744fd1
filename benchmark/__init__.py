"""Timings of our scripts and of other PPO trainers. The sweep and the report are in `ppo_kit.sweep`."""
