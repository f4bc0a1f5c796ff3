"""The `register` command."""

import json
import operator
from argparse import Namespace
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np

import bitloc
from bitloc.geometry.poses import transform
from bitloc.io.clouds import check_cloud_destination, write_cloud
from bitloc.io.images import check_flow_destination, is_image, read_image, write_flow
from bitloc.io.matrices import read_covariance, read_pose

_FOR_CLOUDS = ("guess", "guess_covariance", "vehicle", "gyro", "dictionary")


def run(args: Namespace) -> None:
    images = {is_image(Path(given)) for given in (args.source, args.target) if given}
    if len(images) > 1:
        raise bitloc.BitlocError("One of those is an image and the other is not. Give two clouds, or two images.")
    (_run_on_images if images == {True} else _run_on_clouds)(args)


def _run_on_images(args: Namespace) -> None:
    if args.target is None:
        raise bitloc.BitlocError("An image needs a TARGET image to be registered to.")
    if given := [name for name in _FOR_CLOUDS if getattr(args, name)]:
        raise bitloc.BitlocError(f"--{given[0].replace('_', '-')} is for clouds. Leave it out for images.")
    if args.output:
        check_flow_destination(Path(args.output))
    fit = bitloc.register_images(read_image(Path(args.source)), read_image(Path(args.target)))
    print(json.dumps(fit.to_json()) if args.json else fit)
    if not fit.method.any():
        raise bitloc.BitlocError("No flow: the images are blank, striped or unrelated. Give two views of one scene.")
    if args.output:
        write_flow(Path(args.output), fit.flow, fit.observability, fit.method)


def _run_on_clouds(args: Namespace) -> None:
    if args.target is None and (args.guess or args.output):
        raise bitloc.BitlocError("--guess and -o need a TARGET to align to.")
    if args.output:
        check_cloud_destination(Path(args.output), Path(args.source), Path(args.target))
    guess = read_pose(Path(args.guess)) if args.guess else None if args.target else np.eye(4)
    limits = [bitloc.Bounds.vehicle(*args.vehicle)] if args.vehicle else []
    limits += [bitloc.Bounds.gyro(args.gyro[:3], *args.gyro[3:])] if args.gyro else []
    source = bitloc.read_scan(args.source)
    fit = bitloc.register(
        source,
        bitloc.read_scan(args.target) if args.target else source,
        guess,
        guess_covariance=read_covariance(Path(args.guess_covariance)) if args.guess_covariance else None,
        bounds=reduce(operator.and_, limits) if limits else None,
        dictionary=args.dictionary,
        threads=args.threads,
    )
    if args.json:
        print(json.dumps(fit.to_json(), indent=1))
    if not fit.converged:
        advice = "Check the guess, or leave it out to search." if args.guess else "Check the clouds, or give --guess."
        raise bitloc.BitlocError(f"No pose: {fit.reason}. {advice}")
    if not args.json:
        print(fit if args.target else fit.diagnosis())
    if args.output:
        write_cloud(Path(args.output), replace(source, points=transform(fit.T_target_source, source.points)))
