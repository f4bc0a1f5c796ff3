"""A robot and the node as two processes on a real rclpy, with all of their traffic on loopback."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

PYTHON = os.environ.get("BITLOC_ROS_PYTHON", sys.executable)
_OWN_NETWORK = [
    "unshare",
    "--net",
    *["--map-root-user"] * bool(getattr(os, "geteuid", int)()),
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]


def succeeds(command):
    try:
        return subprocess.run(command, capture_output=True, check=False).returncode == 0
    except FileNotFoundError:
        return False


@cache
def has_ros():
    return succeeds([PYTHON, "-c", "import rclpy, nav_msgs.msg, diagnostic_msgs.msg, std_srvs.srv"])


def run(module, *arguments, logs, timeout, **environment):
    """In a network namespace of its own, where one may be made. Discovery keeps to localhost either way."""
    local = {
        "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST",
        "ROS_LOCALHOST_ONLY": "1",  # Humble's name for it
        "ROS_STATIC_PEERS": "",
        "ROS_DISCOVERY_SERVER": "",
        "ROS_DOMAIN_ID": str(40 + os.getpid() % 60),
        "ROS_LOG_DIR": str(logs),
    }
    command = [*_OWN_NETWORK * succeeds([*_OWN_NETWORK, "true"]), PYTHON, "-m", module, *map(str, arguments)]
    return subprocess.run(
        command, cwd=Path(__file__).parents[2], env=os.environ | local | environment, timeout=timeout, text=True,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False,
    )  # fmt: skip
