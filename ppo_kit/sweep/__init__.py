"""The commands `ppo-sweep`, which trains many runs, and `ppo-report`, which compares them."""
