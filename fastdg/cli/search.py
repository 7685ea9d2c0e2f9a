"""`fastdg search`."""

from pathlib import Path
from typing import Any

from fastdg import cli
from fastdg._shared._text import aligned, printable
from fastdg.cli.console import Parser, fail, note, say
from fastdg.cli.variants import METHODS_HELP, add_shared, read_variants, show, slurm_settings
from fastdg.experiment.config import read_config
from fastdg.experiment.figures import beside_the_guess, figure, title_of
from fastdg.learners import LEARNERS
from fastdg.learners.folds import FORWARD, HELD_OUT, IN_DOMAIN
from fastdg.methods import METHODS
from fastdg.outputs import BEST, REPORT, SEARCHED
from fastdg.tuning.candidates import usual_learners
from fastdg.tuning.pages import RIVALS, leads_of
from fastdg.tuning.rules import COMPLETE, LEVEL
from fastdg.tuning.searching import MINUTES, TRIALS, USUAL_METHODS, search, usual_methods
from fastdg.tuning.tables import VALIDATED_ON, trial_name

LEARNERS_HELP = f"of {', '.join(LEARNERS)} (default: all, unless you name --methods or a network)"


def main(parser: Parser, words: list[str]) -> int:
    _add_flags(parser)
    own = parser.early(words)
    base = read_config(own.config) if own.config else {}
    is_adapting = bool(base.get("data", {}).get("unlabelled")) or any(word.startswith("--unlabelled") for word in words)
    specs = [name for one in own.methods or usual_methods(is_adapting) for name in (METHODS if one == "all" else [one])]
    shared, variants = read_variants(parser, words, specs, base)
    if own.out is None:
        parser.error("the following arguments are required: --out")
    summary = search(
        shared,
        own.out,
        methods=variants,
        learners=own.learners or (None if own.methods else usual_learners(shared)),
        backbones=own.backbones,
        started=next(iter(cli.STARTED), None),
        trials=own.trials,
        minutes=own.minutes,
        selection=own.selection,
        jobs=own.jobs,
        slurm=slurm_settings(own.slurm),
        tell=show,
    )
    say(f"\n{_table(summary)}\n\n{_verdict(summary)}")
    note(text for text in summary["notes"] if text.startswith("--trials"))
    note(summary["best"]["warnings"], "warning")
    if error := summary["best"]["error"]:
        return fail("search", f"the winner could not be trained on all the domains: {error}", status=1)
    say(printable(f"wrote {own.out / BEST}, {own.out / SEARCHED} and {own.out / REPORT}"))
    return 0


def _add_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--methods", nargs="+", metavar="M", help=f"all, or some {METHODS_HELP} (default: {' '.join(USUAL_METHODS)})")
    add("--learners", nargs="+", metavar="L", help=LEARNERS_HELP)
    add("--backbones", nargs="+", metavar="B", help="frozen candidates, from the cheapest (default: by the data)")
    add("--trials", type=int, metavar="N", help=f"over all methods (with no budget: {TRIALS}, or {MINUTES:g} minutes)")
    add("--minutes", type=float, metavar="M", help="for the whole command, apart from embedding the data")
    add("--selection", metavar="RULE", help=f"{HELD_OUT} (the default with two domains), {FORWARD} or {IN_DOMAIN}")
    add_shared(parser, jobs="one for each GPU, or for each core if the network is small")
    add("--out", type=Path, metavar="DIR", help="required; the same command continues a search that is there")


def _table(summary: dict[str, Any]) -> str:
    metric, sign = summary["metric"], 1 if summary["higher_is_better"] else -1
    rows = [["method", "trials", "defaults", "best"]]
    for method in dict.fromkeys(trial["method"] for trial in summary["trials"]):
        own = [trial for trial in summary["trials"] if trial["method"] == method]
        best = max((t["score"] for t in own if t["status"] == COMPLETE), key=lambda score: sign * score, default=None)
        first = figure(own[0]["score"], metric) if own[0]["status"] == COMPLETE else own[0]["status"]
        rows.append([method, str(len(own)), first, figure(best, metric)])
    where = VALIDATED_ON[summary["rule"]]
    return f"{metric} on {where}\n{aligned(rows)}"


def _verdict(summary: dict[str, Any]) -> str:
    metric, winner, expected = summary["metric"], summary["winner"], summary["expectation"]
    lines = [f"winner: {trial_name(winner)}, at {figure(winner['score'], metric)} {title_of(metric)}"]
    if summary["ranked_by"] == "loss":
        lines.append("  chosen by its held-out loss, which is steadier than that score")
    if summary["blend"]:
        lines.append("  of " + ", ".join(f"{one['method']} ({one['weight']:.2f})" for one in summary["blend"]))
    for rival, _, gain, interval in leads_of(summary):
        why = "; the winner is simpler or steadier" if rival == RIVALS["leader"] else ""
        lines.append(f"  against {rival}: {gain} ({LEVEL:.0%} interval {interval}){why}")
    value, low, high = (figure(expected[key], metric) for key in ("value", "low", "high"))
    value += f" {title_of(expected['metric'])}"
    lines.append(f"expect on {expected['on']}: {value} ({expected['level']:.0%} interval {low} to {high})")
    if summary["best"]["test"]:
        lines.append(f"test {metric}: {figure(summary['best']['test_score'], metric)}")
        lines[-1] += beside_the_guess(summary["best"]["constant_guess"], metric, figure)
    if summary["out_of_time"]:
        lines.append("time ran out; the same command with more --minutes goes on")
    return "\n".join(map(printable, lines))
