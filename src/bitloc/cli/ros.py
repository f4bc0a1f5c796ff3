"""The `ros` command."""

from argparse import Namespace
from dataclasses import fields
from importlib.resources import files

import bitloc
from bitloc.cli.config import settings_from
from bitloc.ros.parameters import Parameters


def run(args: Namespace) -> None:
    if args.share:
        print(files("bitloc.ros") / "share")
        return
    if args.site is None:
        raise bitloc.BitlocError("Give the SITE to localize on: a folder made by `bitloc build`.")
    options = {entry.name: value for entry in fields(Parameters) if (value := getattr(args, entry.name, None))}
    parameters = Parameters(**args.parameters, **options)
    try:
        import rclpy  # noqa: F401
    except ImportError as error:
        raise bitloc.BitlocError(
            f"The node needs ROS 2 ({str(error).splitlines()[0]}). Run `source /opt/ros/DISTRO/setup.bash`, and "
            "install bitloc for that Python: python3 -m venv --system-site-packages venv && venv/bin/pip install ."
        ) from error
    from bitloc.ros.node import spin

    spin(bitloc.Site.load(args.site, args.device), parameters, settings_from(args), args.ros_args)
