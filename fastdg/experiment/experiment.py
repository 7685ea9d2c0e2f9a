"""`Experiment`, and `read_data` for those who want its data alone."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from fastdg._shared._errors import InputError, warn_of_losses
from fastdg.encoding.encoder import Context
from fastdg.encoding.kinds import encoded
from fastdg.experiment.applying import require_all_apply
from fastdg.experiment.config import as_yaml, read_config, stored_config
from fastdg.experiment.job import prepare
from fastdg.experiment.setup import Setup
from fastdg.outputs import replacing
from fastdg.reading.roles import ROLES
from fastdg.reading.sources import read
from fastdg.reading.task import Request, Task, skipped_notes
from fastdg.train.trainer import Callback


class Experiment(Setup):
    """All that `fastdg train` is told, as a value that can be saved, compared and sent to another process.

    Each part is a mapping with the keys of `config.yaml`. It holds only what was given, so `"lr" in
    experiment.training` tells whether the rate is yours. Running fills in the rest to suit the data and the backbone.
    An unknown key or a wrong value raises a ValueError that names it.

    Args:
        data: such as `{"source": "PACS/", "test_domains": ["sketch"]}`, or the source alone. A DataFrame
            may stand wherever a table's path does.
        model: such as `{"backbone": "resnet50"}`.
        method: a name, `"FILE.py:CLASS"`, a mapping such as `{"name": "coral", "penalty": 0.5}`, or a method.
        training: `fit`'s settings, such as `{"epochs": 5}`, and `device`, `precision`, `workers`, `tensorboard`, `tag`.
    """

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Experiment":
        """From a YAML file, such as a run's `config.yaml`. A method's Python file that it names is imported."""
        return Experiment(**read_config(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(Path(path)) as file:
            file.write(as_yaml(self.to_dict()).encode())

    def run(
        self, out: str | os.PathLike[str], *, resume: bool = False, callbacks: Iterable[Callback] = ()
    ) -> dict[str, Any]:
        """Train and test, write the run's files to `out`, and return the results. It warns of what it leaves out.

        With `resume` it continues the run in `out`, if there is one, and takes from it whatever is left out here.
        Each of `callbacks` gets each epoch's record as it is made.
        """
        folder = Path(out).expanduser()
        experiment = self.over(stored_config(folder)) if resume else self
        require_all_apply(experiment)
        with closing(prepare(experiment, callbacks=callbacks)) as job:
            warn_of_losses(job.notes)
            job.open(folder, resume)
            return job.finish()


def read_data(
    source: Any,
    *,
    class_map: Mapping[str, str] | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    **settings: Any,
) -> Task:
    """Read what `fastdg train --data` takes. The result has `train`, `val` (or None), `test`, `notes` and `skipped`.

    Image files become uint8 `[3, size, size]`, 224 by default. Unless `skip_bad_images`, none is opened here.

    Args:
        source: a built-in name, `wilds:<name>`, a path or a DataFrame.
        class_map: `{old name: new name}`, to join classes that the domains name differently.
        columns: a table's own headers by role, such as `{"label": "species"}`.
        settings: any other of an experiment's settings for its `data`, such as `test_domains`.
    """
    if unknown := (columns or {}).keys() - ROLES.keys():
        raise InputError(f"unknown column role {min(unknown)!r}; the roles are {', '.join(ROLES)}")
    settings |= {f"{role}_column": header for role, header in (columns or {}).items()}
    settings |= {"source": source, "class_map": [f"{old}={new}" for old, new in (class_map or {}).items()]}
    setup = Setup({"check_inputs": False} | settings)
    task = encoded(read(request := Request(**setup.data)), setup.model, Context(request))
    warn_of_losses(task.notes + skipped_notes(task.skipped))
    return task
