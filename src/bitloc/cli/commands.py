"""What each command does. Results go to standard output, and all else to standard error."""

import json
import sys
from argparse import Namespace
from dataclasses import asdict

import bitloc
from bitloc.cli.display import shown_progress


def demo(args: Namespace) -> None:
    with shown_progress() as progress:
        site, evaluation = bitloc.run_demo(args.output, args.seed, args.length, args.steps, progress)
    print(f"{site.check}\n\nAnother day, the opposite lane, each scan on its own:\n{evaluation}")
    print(f"\nThe drives, the site and the run are in {args.output}.")


def build(args: Namespace) -> None:
    with shown_progress() as progress:
        site = bitloc.build(
            args.source,
            args.poses,
            args.output,
            preset=args.preset,
            steps=args.steps,
            seed=args.seed,
            progress=progress,
        )
    print(f"{site.sensor}\n{site.check}\nSaved the site to {args.output}.")


def localize(args: Namespace) -> None:
    drive = bitloc.open_drive(args.drive)
    if not args.independent:
        print(
            "Note: bitloc has no tracker, so each scan is localized on its own, as with --independent.", file=sys.stderr
        )
    with shown_progress() as progress:
        outcomes = bitloc.localize(bitloc.Site.load(args.site), drive, args.output, progress)
    print(f"Found {outcomes.pop('tracking', 0)} of {len(drive)} scans. Saved the run to {args.output}.")
    for reason, count in outcomes.most_common():
        print(f"  No pose for {count}: {reason}.")


def evaluate(args: Namespace) -> None:
    evaluation = bitloc.evaluate(args.run, args.reference)
    print(json.dumps(asdict(evaluation), indent=1) if args.json else evaluation)


def register(args: Namespace) -> None:
    from bitloc.cli.register import run  # its imports are heavy, and no other command's

    run(args)
