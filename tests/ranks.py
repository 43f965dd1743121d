"""Run a check in several processes that talk over gloo."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def on_ranks(ranks, folder, check, *arguments, method="spawn"):
    """Call `check(*arguments)` on each rank of a new default group. Fail if any rank does."""
    work = ranks, folder / "store", check, arguments
    torch.multiprocessing.start_processes(_rank, work, nprocs=ranks, start_method=method)


def _rank(rank, ranks, store, check, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=240), world_size=ranks, rank=rank
    )
    check(*arguments)
    dist.barrier()  # so that no rank closes its sockets while another still reads
    dist.destroy_process_group()
    # Once a `DTensor` or FSDP has used a group, PyTorch keeps gloo's threads alive past this point.
    # One that frees its last work while Python shuts down aborts the process. So a rank that has
    # passed leaves as a forked one does, with no shutdown.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
