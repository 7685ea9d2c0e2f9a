"""`fastdg train`."""

import argparse
import re
import sys
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastdg._settings import check_number
from fastdg._text import aligned, printable
from fastdg.cli.data_flags import SOURCES, add_data_arguments, request_from, skipped_notes
from fastdg.cli.errors import fail
from fastdg.cli.method_flags import add_method_arguments, build_method
from fastdg.cli.model_choice import add_model_arguments, choose_blueprint, image_defaults, is_pretrained
from fastdg.cli.report import render
from fastdg.data.inspection import bad_inputs, without
from fastdg.data.readers import read_task
from fastdg.data.task import Task
from fastdg.models.blueprint import Blueprint
from fastdg.models.storage import backbone_files
from fastdg.train.run import Run
from fastdg.train.rundir import REPORT, RunDirectory
from fastdg.train.runtime import Runtime
from fastdg.train.settings import EPOCHS, VAL_SHARE, Settings

DATA_MAY_SET = ("epochs", "select", "average_weights")  # unless a flag does


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add_method_arguments(parser)
    add = parser.add_argument_group("run").add_argument
    add("--seed", type=int, default=0, metavar="S", help="default: %(default)s")
    add("--out", type=Path, metavar="DIR", help="folder for the run's files (default: a new one under runs/)")
    add("--resume", action="store_true", help="continue the run in --out, or start it if there is none")
    add("--tag", metavar="TEXT", help="a word for the default folder's name and the results; it changes nothing else")
    parser.epilog = "DomainLab's flags, such as --te_d, --task, --trainer and --epos, are accepted too."


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that `fastdg compare` shares."""
    group = parser.add_argument_group("data")
    add, switch = group.add_argument, argparse.BooleanOptionalAction
    add("--data", default="rotated-digits", metavar="NAME|PATH", help=f"{SOURCES} (default: %(default)s)")
    add_data_arguments(group)
    add("--image-size", type=int, metavar="N", help="side that images are resized to (default: the backbone's own)")
    add("--no-augment", action="store_true", help="do not crop, flip and recolour image files in training")
    add("--no-check-inputs", action="store_true", help="do not read every input once before training")
    add_model_arguments(parser)

    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=int, metavar="N", help=f"classifier epochs (default: {EPOCHS}; 4 for colored-mnist)")
    add("--batch-size", type=int, metavar="N", help="for each rank: matched rows in matchdg, samples elsewhere")
    add("--lr", type=float, metavar="R", help="AdamW's learning rate (default: 1e-3; 1e-4 for pretrained weights)")
    add("--max-grad-norm", type=float, metavar="X", help="scale down any larger gradient (default: no limit)")
    add("--select", choices=["accuracy", "worst_group_accuracy"], help="the validation score that picks the epoch")
    add("--freeze-batch-norm", action=switch, help="keep its running statistics (default: with pretrained weights)")
    add("--average-weights", action=switch, help="keep the mean of the weights over most of training")
    add("--device", metavar="D", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    add("--precision", default="auto", metavar="P", help="auto (default), float32, bfloat16 or float16")
    add("--workers", type=int, metavar="N", help="processes that decode images (default: up to 8 with a GPU)")
    add("--memory-gib", type=float, metavar="X", help="for a match update's embeddings, and for its search")
    add(
        "--checkpoint-minutes",
        type=float,
        default=Settings.checkpoint_minutes,
        metavar="X",
        help="within an epoch (default: %(default)g)",
    )


def run(args: argparse.Namespace, verbose: bool = True) -> int:
    """A user's mistake raises, before any training."""
    training, blueprint, task, notes = prepare(args)
    first, files = training.ranks.rank == 0, backbone_files(blueprint)
    with closing(training):
        training.open(args.out or training.ranks.on_first(lambda: _new_folder(args)), args.resume)
        for note in notes if first else ():
            print(f"note: {printable(note)}", file=sys.stderr)
        if first and verbose:
            print(
                f"{args.method} with {blueprint.backbone} on {args.data}: {len(training.data)} training samples, "
                f"{len(blueprint.classes)} classes, {training.config['device']}, {training.config['precision']}"
                + f", {training.ranks.world} ranks" * (training.ranks.world > 1)
                + (f"; resuming in the {training.loop.stage.name} stage" if training.loop else "")
            )
        try:
            for name, contents in files.items():
                training.write(partial(RunDirectory.write, name=name, contents=contents))
            results = training.train_and_score(blueprint, task.test)
            training.write(lambda folder: folder.write(REPORT, render(training, results, task).encode()))
            training.write(lambda folder: folder.write_results(results))
        except (FloatingPointError, OSError, ValueError) as error:
            return fail("train", error, status=1)
    training.ranks.finished()
    if first and verbose:
        print(f"\n{_summary(results)}\nwrote {training.path}")
    return 0


def prepare(args: argparse.Namespace) -> tuple[Run, Blueprint, Task, list[str]]:
    """Everything that a user's mistake can stop, the quickest checks first."""
    build_method(args, {})
    check_number("--seed", args.seed, whole=True, at_least=0)
    for name in ("epochs", "batch_size", "image_size", "lr", "max_grad_norm", "memory_gib"):
        if (value := getattr(args, name)) is not None:
            check_number(f"--{name.replace('_', '-')}", value, above=0)
    if args.resume and args.out is None:
        raise ValueError("--resume needs --out, the folder of the run")
    runtime = Runtime.choose(nn.Identity(), args.device, args.precision, args.workers)
    if args.out is not None:
        runtime.ranks.on_first(lambda: RunDirectory.check(args.out, args.resume))

    backbone, image_size = image_defaults(args)
    task = read_task(args.data, request_from(args, image_size, not args.no_augment))
    if args.skip_bad_images or not args.no_check_inputs:
        shares = runtime.ranks.gather(bad_inputs(task, args.skip_bad_images, runtime.ranks.rank, runtime.ranks.world))
        task = without(task, {position: why for share in shares for position, why in share.items()})
    method, notes = build_method(args, task.defaults.get(args.method, {}))
    blueprint = choose_blueprint(args, task, backbone, notes)
    torch.manual_seed(args.seed)
    model = blueprint.build(not args.no_pretrained)
    pretrained = is_pretrained(str(blueprint.backbone), model.featurizer, not args.no_pretrained)
    if pretrained and args.no_pretrained:
        raise ValueError(f"--no-pretrained cannot reach {backbone}: give its function an argument `pretrained`")

    lr = args.lr or (1e-4 if pretrained else 1e-3)
    usual = {name: value for name, value in task.defaults.items() if name in DATA_MAY_SET}
    settings = Settings(
        **usual | {name: value for name in DATA_MAY_SET if (value := getattr(args, name)) is not None},
        batch_size=args.batch_size,
        lr=lr,
        head_lr=3e-3 if pretrained and not args.lr else None,
        max_grad_norm=args.max_grad_norm,
        seed=args.seed,
        freeze_batch_norm=pretrained if args.freeze_batch_norm is None else args.freeze_batch_norm,
        memory_gib=args.memory_gib,
        checkpoint_minutes=args.checkpoint_minutes,
    )
    described = {
        "data": args.data,
        "test_domains": task.test.present_domains(),
        "model": args.model,
        "backbone": blueprint.backbone,
        "pretrained": pretrained,
        "image_size": image_size,
        "augment": not args.no_augment and task.preprocessing["kind"] == "image",
        "tag": args.tag,
        **(blueprint.hduva or {}),
    }
    training = Run(model, task.train, method, task.val or VAL_SHARE, settings, runtime, described=described)
    if not len(task.test):
        notes.append("there is no test set; --test-domains holds some domains out for one")
    return training, blueprint, task, task.notes + skipped_notes(task.skipped) + notes


def _new_folder(args: argparse.Namespace) -> Path:
    name = re.sub(r"[^\w.-]", "_", "-".join(filter(None, (Path(args.data).stem, args.method, args.tag))))
    return next(path for number in count(1) if not (path := Path("runs") / f"{name}-{number}").exists())


def _summary(results: dict[str, Any]) -> str:
    rows: list[tuple[object, ...]] = [("split", "domain", "samples", "accuracy")]
    for split, scores in results["splits"].items():
        for domain, score in scores["domains"].items() if scores else ():
            rows.append((split, domain, score["samples"], f"{score['accuracy']:.1%}"))
    keys = ("val_accuracy", "test_accuracy", "worst_group_accuracy", "match_overlap", "match_recall")
    figures = (f"{key.replace('_', ' ')} {results[key]:.1%}" for key in keys if results.get(key) is not None)
    return f"{aligned(rows, left=2)}\n\nepoch {results['best_epoch']}: {', '.join(figures)}"
