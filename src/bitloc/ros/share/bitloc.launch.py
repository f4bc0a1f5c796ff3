"""ros2 launch "$(bitloc ros --share)/bitloc.launch.py" site:=SITE [topic:=/points] [rviz:=true]"""

from pathlib import Path

from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch_ros.actions import Node

ARGUMENTS = {
    "site": (None, "a folder made by `bitloc build`"),
    "topic": ("", "the LiDAR's topic; empty: the only one"),
    "imu": ("", "an Imu topic"),
    "odometry": ("", "an Odometry topic; empty: from /tf"),
    "config": ("", "a TOML file of bitloc's settings"),
    "params_file": ("", "a YAML file of ROS parameters"),
    "use_sim_time": ("false", "true when playing a bag with --clock"),
    "rviz": ("false", "also start RViz"),
}


def nodes(context):
    given = context.launch_configurations
    clock = {"use_sim_time": given["use_sim_time"].lower() == "true"}
    options = [f"--{name}={given[name]}" for name in ("topic", "imu", "odometry", "config") if given[name]]
    files = [given["params_file"]] if given["params_file"] else []
    # With no package, launch looks for the executable on PATH.
    started = [
        Node(
            executable="bitloc", arguments=["ros", given["site"], *options], parameters=[clock, *files], output="screen"
        )
    ]
    if given["rviz"].lower() == "true":
        view = str(Path(__file__).with_name("bitloc.rviz"))
        scans = [("/points", given["topic"])] if given["topic"] else []
        started.append(
            Node(package="rviz2", executable="rviz2", arguments=["-d", view], parameters=[clock], remappings=scans)
        )
    return started


def generate_launch_description():
    declared = [
        DeclareLaunchArgument(name, default_value=default, description=about)
        for name, (default, about) in ARGUMENTS.items()
    ]
    return LaunchDescription([*declared, OpaqueFunction(function=nodes)])
