"""`ppo-sweep`, from a checkout that is not installed."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from ppo_sweep.sweep import *  # noqa: F403
from ppo_sweep.sweep import main
from ppo_sweep.workers import fraction_done, start  # noqa: F401

if __name__ == "__main__":
    sys.exit(main())
