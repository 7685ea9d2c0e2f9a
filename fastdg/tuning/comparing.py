"""`compare`.

`compare.json` has:

- `kind` ("compare"), `data`, `objective`, `rule`, `trials` (None without a search), `seeds`, `notes`;
- `metric`, which selects; `metrics`, which are tabulated; and `higher_is_better`, for each of those;
- `columns`, the held-out domains; `methods`; `baseline` and `reference`, which name the linear and the ERM row, if any;
- `runs`, each with `method`, `held_out`, `seed`, `folder` (None for the baseline), `error`, the chosen `settings`,
  `trials` (their count by status), `validation` (of `metric`), `test` (by metric), `seconds`, `search_seconds` and
  `warnings`;
- `rows`, each with `method` and `cells`, by column and then "mean of all" if there are several. A cell has `runs`,
  `validation` and `test[metric]` as `{mean, std, error, seeds}`, `against_erm[metric]` as
  `{mean, low, high, level, pairs}` or None, `seconds` and `search_seconds`. A figure that the runs cannot give is None.
- `names`, which the tables use for methods from a file; `aligned`, the methods that saw the held-out inputs.

Of several data sets its `kind` is "data sets". It has `rows` with a cell for each, and their own files in `data_sets`.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from fastdg._shared._errors import InputError
from fastdg.experiment import Experiment
from fastdg.experiment.config import Config, layered, python_files, read_config
from fastdg.outputs import DATA_SETS, OutputFolder, require_free
from fastdg.tuning.grid import Grid, Terms, folder_name
from fastdg.tuning.pages import publish
from fastdg.tuning.scheduler import Scheduler
from fastdg.tuning.spaces import OTHER_LEARNERS, Methods, variants_of, with_learner
from fastdg.tuning.standings import MEAN, joined
from fastdg.tuning.study import Tell, tell_losses

SEVERAL = "comparison of data sets"  # as a kind of job


def compare(
    experiment: Experiment,
    out: str | os.PathLike[str],
    *,
    methods: Methods | None = None,
    data: Sequence[str | os.PathLike[str]] | None = None,
    defaults: str | os.PathLike[str] | None = None,
    seeds: int = 3,
    trials: int | None = None,
    selection: str | None = None,
    metrics: Sequence[str] | None = None,
    baseline: bool = True,
    keep_checkpoints: bool = False,
    jobs: int | None = 1,
    slurm: Mapping[str, Any] | None = None,
    tell: Tell = tell_losses,
) -> dict[str, Any]:
    """Train each method with each domain held out, for each seed. Write the tables to `out` and return `compare.json`.

    The experiment's test domains are held out in turn. The same call continues a comparison that was stopped, and
    whatever it leaves out comes from the folder.

    Args:
        methods: as `search` takes them. By default ERM and the experiment's own. A mapping's keys name the rows.
        data: several data sets, in place of the experiment's. Each gets a folder in `out`, beside a table of them all.
            A config file is a data set, whose settings fill in what the experiment leaves out.
        defaults: a config file that fills in what both of those leave out.
        seeds: the runs have the seeds 0 to `seeds` - 1.
        trials: the budget of a search inside each method, held-out domain and seed. The first trial has the defaults.
        selection: how that search chooses: "in-domain" (the default), "held-out-domain" or "oracle".
        metrics: those to tabulate. By default the objective's usual one, and for classes the worst group's accuracy.
        baseline: whether to add a row for a linear model.
        keep_checkpoints: whether the runs that this call trains keep theirs, from which more epochs can go on.
        jobs, slurm: as `search` takes them.
        tell: gets `("note", text)`, `("start", run)`, `("trial", record)` and `("end", run)`.
            By default, what is left out is a warning.
    """
    folder, terms = Path(out).expanduser(), Terms(seeds, trials, selection, metrics, baseline, keep_checkpoints, tell)
    asked = variants_of(experiment, ["erm", experiment.method.name or "erm"] if methods is None else methods)

    def on(source: str, place: Path, only_check: bool = False) -> dict[str, Any]:
        shared, variants = experiment, asked
        if data or defaults or is_config(source):
            settings = _settings_of(source, read_config(defaults) if defaults else {})
            for file in python_files(settings | {"method": {}}) if only_check or not data else ():
                tell("note", f"running {file}, which the stored settings name")
            shared = _on_data_set(experiment, settings | {"method": {}})
            variants = {title: _on_data_set(variant, settings) for title, variant in asked.items()}
        with closing(Scheduler(place, "comparison", jobs, slurm)) as scheduler:
            grid = Grid(scheduler, shared, variants, terms)
            return {} if only_check else grid.carry_out()

    if not data:
        return on(experiment.data.source, folder)
    sources = _named([data] if isinstance(data, str) else [str(one) for one in data])
    folders = {name: folder_name(name) for name in sources}
    require_free(folder, SEVERAL)
    for name in sources:  # A mistake in the last must not come to light days in.
        on(sources[name], folder / folders[name], only_check=True)
    with closing(OutputFolder(folder, SEVERAL)) as output:
        output.write_json(DATA_SETS, {"folders": folders})
        summaries = {}
        for name in sources:
            tell("note", f"comparing on {name}")
            summaries[name] = on(sources[name], folder / folders[name])
        return publish(output, joined(summaries, folders))


def _named(sources: Sequence[str]) -> dict[str, str]:
    """Each by its file's or its folder's name, or by its whole path where those clash."""
    if len(set(sources)) < len(sources):
        raise InputError("--data names the same data twice")
    short = [Path(source).name.partition(".")[0] for source in sources]
    return {
        one if one and short.count(one) == 1 and one != MEAN else source: source
        for one, source in zip(short, sources, strict=True)
    }


def is_config(source: str) -> bool:
    return source.lower().endswith((".yaml", ".yml"))


def _settings_of(source: str, defaults: Config) -> Config:
    own = read_config(source) if is_config(source) else {"data": {"source": source}}
    if not own.get("data", {}).get("source"):
        raise InputError(f"{source} stands for a data set, so it must have data.source")
    return layered(defaults, own)


def _on_data_set(experiment: Experiment, settings: Config) -> Experiment:
    """What the experiment gives comes first, apart from its source."""
    own = experiment.over(settings).updated(data={"source": settings["data"]["source"]})
    return with_learner(own, own.model.learner) if experiment.model.learner in OTHER_LEARNERS else own
