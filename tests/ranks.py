"""Runs a test module's `on_*` functions on several gloo ranks, under torchrun."""

import datetime
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def torchrun(ranks, module, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={ranks}", "-m", module, *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, f"{result.stdout[-500:]}\n{result.stderr[-6000:]}"
    assert result.stdout.count("all passed") == ranks


def main(namespace, *arguments):
    """Every rank draws the same random numbers."""
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=5))
    checks = [function for name, function in namespace.items() if name.startswith("on_")]
    assert checks
    for check in checks:
        torch.manual_seed(0)
        print(check.__name__, *arguments, flush=True)
        check(*arguments)
    dist.barrier()
    dist.destroy_process_group()
    print("all passed", flush=True)
    os._exit(0)  # a thread of gloo's can abort the process while the interpreter shuts down
