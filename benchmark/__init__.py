"""Sweeps, reports and comparisons with other PPO trainers."""
