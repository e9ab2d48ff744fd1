"""Train one peer until it is stopped, logging to the working directory."""

import json
import os
import sys
from importlib import import_module

from benchmark.peers import Settings

settings = Settings(**json.loads(sys.argv[1]))
if settings.peer != "rltools":
    import_module("torch").set_num_threads(settings.threads)
os.environ["MKL_NUM_THREADS"] = str(settings.threads)
os.environ["NPROC"] = str(settings.threads)  # the size of XLA's thread pool
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["SB3_LOGDIR"] = "."  # else it leaves a folder in the system's temporary directory
import_module(f"benchmark.peers.run_{'sb3' if settings.peer == 'sbx' else settings.peer}").train(settings)
