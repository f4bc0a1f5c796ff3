"""The `paper` command."""

from argparse import Namespace

import bitloc
from bitloc.cli.display import shown_progress
from bitloc.learning.paper import team
from bitloc.research.protocols import PROTOCOLS
from bitloc.research.running import held_in, run_study


def run(args: Namespace) -> None:
    def opened(paths: list[str]) -> list:
        """A data set's root is no drive."""
        if args.action in PROTOCOLS or held_in(args.source[0]):
            return paths
        return [bitloc.open_drive(path, args.topic, args.deskewed) for path in paths]

    with shown_progress() as progress:
        result = run_study(
            args.action, opened(args.source), args.output, poses=args.poses, test=opened(args.test),
            test_poses=args.test_poses, presets=args.presets, small=args.small, seeds=args.seeds, steps=args.steps,
            device=args.device, teacher_weights=args.teacher_weights, progress=progress,
        )  # fmt: skip
    if team.rank() == 0:
        print(result)
