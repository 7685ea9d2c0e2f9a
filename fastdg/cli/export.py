"""`fastdg export`."""

import argparse
from pathlib import Path

from fastdg._shared._text import printable
from fastdg.cli.console import say
from fastdg.cli.predict import add_run
from fastdg.predicting import Predictor
from fastdg.predicting.formats import FORMATS


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    add_run(parser)
    parser.add_argument("--format", choices=list(FORMATS), help="(default: as the name of --out ends)")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="such as model.onnx or model.pt2")
    parser.add_argument(
        "--data", metavar="PATH", help="a table or arrays to check the file on (default: the training file)"
    )
    args = parser.parse_args(words)
    checked = Predictor.load(args.run, args.trust_code).export(args.out, args.format, data=args.data)
    sizes, out = ", ".join(map(str, checked.batch_sizes)), printable(args.out)
    say(f"wrote {out}; on batches of {sizes} it differs from the model by at most {checked.difference:.1e}")
    source = printable(args.data or "the training file")
    say(f"the last was {checked.real_rows} rows of {source}" if checked.real_rows else "all were made up")
    return 0
