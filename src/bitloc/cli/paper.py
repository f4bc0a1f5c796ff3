"""The `paper` command."""

import json
from argparse import Namespace
from pathlib import Path

import bitloc
from bitloc.cli.display import shown_progress
from bitloc.errors import BitlocError
from bitloc.learning.paper import team
from bitloc.learning.paper.metrics import MetricsLog
from bitloc.learning.paper.recipes import RECIPES
from bitloc.mapping.build import check_training, require_training
from bitloc.research.protocols import PROTOCOLS, Protocol


def run(args: Namespace) -> None:
    check_training(args.steps, 0)
    require_training(args.device)
    from bitloc.learning.paper.trainer import Course
    from bitloc.mapping.published import Plan
    from bitloc.research import material, plots, study

    suffix, folder, protocol = "-small" * args.small, Path(args.output), _protocol(args)
    base, lead = RECIPES["bhvit" + suffix], team.rank() == 0
    dinov2 = Plan.checked("diffloc", base.teacher(), args.device, None, None, args.teacher_weights or "", ()).dinov2
    with study.open_folder(folder) as journal, shown_progress() as progress:
        if protocol:
            data = material.of_protocol(protocol, Path(args.source[0]), base.size)
        else:
            tests = dict(zip(args.test, _posed(args.test, args.test_poses, args), strict=True))
            data = material.of_drives(_posed(args.source, args.poses, args), tests, base.size, journal, progress)
        log = MetricsLog(folder / "training.csv" if lead else None)
        work = study.Study(data, Course(data.lessons, log, progress, args.steps, args.device), journal, base, dinov2)
        if args.action == "diagnose":
            found = work.diagnose()
            if lead:
                (folder / "diagnostics.json").write_text(json.dumps(found, indent=1))
                plots.write_diagnostics(folder / "diagnostics.html", found)
                print(f"Saved {folder / 'diagnostics.html'}, and its figures as diagnostics.json.")
            return
        ablating = args.action == "ablate"
        recipes = study.ablations(base) if ablating else {name: RECIPES[name + suffix] for name in args.presets}
        rows, file = [], folder / ("ablations.csv" if ablating else "results.csv")
        for row in work.compare(recipes, args.seeds):
            rows.append(row)
            if lead:
                study.write_rows(file, rows)
    if lead:
        print(f"{study.summary(rows)}\n\nSaved each seed's and each drive's errors to {file}.")


def _protocol(args: Namespace) -> Protocol | None:
    """The data set that the command names, or that the source is the root of."""
    root = Path(args.source[0])
    held = (each for each in PROTOCOLS.values() if len(each.missing(root)) < len(each.train + each.test))
    protocol = PROTOCOLS.get(args.action) or next(held, None)
    if protocol and (args.poses or args.test or args.test_poses or len(args.source) > 1):
        raise BitlocError(f"The {protocol.name} protocol fixes its drives and poses. Give only the data set's folder.")
    if not protocol and not args.test and args.action != "diagnose":
        raise BitlocError("Give a drive to test on with --test, or the folder that holds Oxford's or NCLT's drives.")
    if args.seeds < 1:
        raise BitlocError(f"The number of seeds must be at least 1, not {args.seeds}.")
    return protocol


def _posed(paths: list[str], poses: list[str] | None, args: Namespace) -> list:
    if poses and len(poses) != len(paths):
        raise BitlocError(f"There are {len(paths)} drives and {len(poses)} sets of poses. Give one for each drive.")
    drives = [bitloc.open_drive(path, args.topic, args.deskewed) for path in paths]
    return [(drive, bitloc.drive_poses(drive, given)) for drive, given in zip(drives, poses or paths, strict=True)]
