"""The real data sets of the benchmarks, as an experiment's `data` and a metric. The manual credits them."""

import json
from pathlib import Path
from typing import Any

TABLES = {"hotels": "auroc", "houses": "r2", "bank": "auroc", "air": "r2", "lifting": "accuracy", "clothing": "auroc"}
ASSAYS = "NR-AR NR-AR-LBD NR-AhR NR-Aromatase NR-ER NR-ER-LBD NR-PPAR-gamma SR-ARE SR-ATAD5 SR-HSE SR-MMP SR-p53"


def data_sets(folder: Path) -> dict[str, tuple[dict[str, Any], str]]:
    def data(file: str, *test_domains: object, **more: Any) -> dict[str, Any]:
        return {"source": str(folder / file), "test_domains": list(test_domains) or None} | more

    tested = json.loads((folder / "tables/test_domains.json").read_text())
    sets = {name: (data(f"tables/{name}.csv.gz", *tested[name]), TABLES.get(name, "accuracy")) for name in tested}
    molecules = {"label_column": ASSAYS.split(), "domain_column": "scaffold", "skip_bad_molecules": True}
    hours = {"label_column": "cnt", "domain_column": "season"}
    return sets | {
        "heart": (data("heart.csv", "Cleveland", label_column="disease", domain_column="hospital"), "auroc"),
        "bike": (
            data("bike.csv", "summer", **hours, ignore_columns=["casual", "registered", "instant", "dteday", "mnth"]),
            "r2",
        ),
        "sentences": (data("sentences.csv", "yelp"), "accuracy"),
        "tox21": (data("tox21.csv", **molecules), "auroc"),
        "amazon_words": (data("amazon_words.npz", "kitchen"), "accuracy"),
        "pacs_resnet18": (data("pacs_resnet18.npz", "cartoon"), "accuracy"),
        "pacs_dinov2": (data("pacs_dinov2.npz", "cartoon"), "accuracy"),
    }
