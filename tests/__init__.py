"""Before anything imports these libraries: no test may reach the network, or the user's keys."""

import os
import sys

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB__DISABLE_STATS="true",
    WANDB__DISABLE_MACHINE_INFO="true",
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
    no_proxy=",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1"])),
    OMP_NUM_THREADS="1",
)
os.environ.pop("WANDB_API_KEY", None)
