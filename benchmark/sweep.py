"""`ppo-sweep`, from a checkout that is not installed."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from ppo_kit.sweep.sweep import main

if __name__ == "__main__":
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), sys.path[0]]))  # the runs' kit
    sys.exit(main())
