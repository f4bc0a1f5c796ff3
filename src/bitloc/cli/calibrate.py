"""The `calibrate` command."""

import json
import sys
from argparse import Namespace
from pathlib import Path

import bitloc
from bitloc.cli.display import shown_progress
from bitloc.io.recording import Recording
from bitloc.tracking.calibration.result import check_destination


def run(args: Namespace, drive: Recording) -> None:
    if args.output:
        check_destination(Path(args.output))
    with shown_progress() as progress:
        found = bitloc.calibrate(drive, args.imu, progress, lambda problem: print(f"Found {problem}", file=sys.stderr))
    print(json.dumps(found.to_json(), indent=1) if args.json else found)
    if not found.healthy:
        raise bitloc.BitlocError("The calibration is not healthy, so was not saved. Record the drive again as advised.")
    if args.output:
        found.save(args.output)
        print(f"Saved it. Give `localize` or `odometry` the option --calibration {args.output}", file=sys.stderr)
    else:
        print("To save it for `localize` and `odometry`, give -o FILE.", file=sys.stderr)
