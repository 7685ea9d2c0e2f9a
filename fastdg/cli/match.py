"""`fastdg match`."""

from contextlib import closing
from pathlib import Path

from fastdg._shared._errors import InputError
from fastdg._shared._text import printable
from fastdg.cli import summary
from fastdg.cli.console import Parser, fail, note, say
from fastdg.cli.train import CONFIG_HELP, experiment_from
from fastdg.experiment.job import prepare
from fastdg.methods.matchdg import MatchDG, files
from fastdg.outputs import MATCHES, replacing, require_replaceable, with_parents


def main(parser: Parser, words: list[str]) -> int:
    add = parser.add_argument
    add("--out", type=Path, metavar="FILE", help="the .parquet or .csv to write")
    add("--method", metavar="NAME|FILE.py:CLASS", help="matchdg, or a subclass of your own")
    add("--config", metavar="FILE", help=CONFIG_HELP)
    experiment, unused = experiment_from(parser, words, {"method": {"name": "matchdg"}})
    if not issubclass(experiment.method.kind, MatchDG):
        raise InputError(f"only matchdg finds matches, and the method is {experiment.method.name}")
    if (out := parser.early(words).out) is None:
        raise InputError("--out must name the .parquet or .csv to write")
    as_csv = files.is_csv(out := out.expanduser())
    require_replaceable(out, "matches", files.holds_matches)

    with closing(prepare(experiment, callbacks=[lambda record: say(summary.epoch(record))])) as job:
        trainer, ranks = job.learner.trainer, job.run.ranks
        assert trainer is not None
        if ranks.rank == 0:
            note([*job.notes, *unused])
        try:
            trainer.train(earlier_only=True)
        except FloatingPointError as error:
            return fail("match", error, status=1)
        write = trainer.files()[MATCHES]

        def save() -> None:
            with with_parents(out), replacing(out) as file:
                write(file, as_csv=as_csv)
            say(f"wrote {printable(out)}: {len(trainer.method.state['table']):,} matched rows")

        ranks.on_first(save)
        ranks.finished()
    return 0
