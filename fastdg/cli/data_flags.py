"""The flags that say how data is read."""

import argparse
from pathlib import Path

from fastdg._settings import check_number
from fastdg.data.readers import BUILT_IN
from fastdg.data.tables import COLUMNS
from fastdg.data.task import Request

SOURCES = f"an image folder, list files, a table, an .npz, a folder of .npy, wilds:<name>, or {', '.join(BUILT_IN)}"


def add_data_arguments(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    add("--data-dir", type=Path, metavar="DIR", help="where built-in data is, or where a list's or table's paths start")
    add("--test-domains", nargs="+", metavar="D", help="domains to hold out and test on")
    add("--train-domains", nargs="+", metavar="D", help="domains to train on (default: the others)")
    add("--class-map", nargs="+", action="extend", default=[], metavar="OLD=NEW", help="rename or join classes")
    for role in COLUMNS:
        add(f"--{role}-column", metavar="NAME", help=f"a table's header for the {role}")
    add("--digits", type=int, metavar="N", help="images for each angle of the rotated sets")
    add("--skip-bad-images", action="store_true", help="leave out, and count, images that cannot be decoded")


def request_from(args: argparse.Namespace, image_size: int | None = None, augment: bool = True) -> Request:
    if bad := [pair for pair in args.class_map if not all(pair.partition("="))]:
        raise ValueError(f"--class-map takes OLD=NEW, got {bad[0]!r}")
    if args.digits is not None:
        check_number("--digits", args.digits, whole=True, at_least=1)
    return Request(
        test_domains=args.test_domains,
        train_domains=args.train_domains,
        data_dir=args.data_dir and args.data_dir.expanduser(),
        image_size=image_size,
        class_map=dict(pair.split("=", 1) for pair in args.class_map),
        columns={role: name for role in COLUMNS if (name := getattr(args, f"{role}_column"))},
        digits=args.digits,
        augment=augment,
    )


def skipped_notes(skipped: dict[str, list[str]]) -> list[str]:
    return [
        f"skipped {len(some)} ({why}): {some[0]}{', ...' * (len(some) > 1)}" for why, some in skipped.items() if some
    ]
