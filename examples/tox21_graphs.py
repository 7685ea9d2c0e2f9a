"""A graph network on Tox21, with scaffolds as the domains. `collate` turns a list of molecules into one graph.

    python examples/tox21_graphs.py tox21.csv [EPOCHS]    # needs rdkit and torch-geometric

The table has `smiles`, `scaffold`, `split`, and the assays, whose names start with NR- or SR-.
"""

import sys

import pandas as pd
import torch
from nets.graph import GraphNetwork
from torch_geometric.data import Batch
from torch_geometric.utils import from_smiles

import fastdg

table = pd.read_csv(sys.argv[1])
assays = table.filter(regex="^(NR|SR)-")  # NaN marks a result that is not known.
graphs = [from_smiles(smiles) for smiles in table["smiles"]]
data = fastdg.DomainDataset(graphs, assays, table["scaffold"], objective="multilabel", collate=Batch.from_data_list)
train, test = (data.subset(torch.tensor((table["split"] == name).tolist())) for name in ("train", "test"))

torch.manual_seed(0)
model = fastdg.Classifier(network := GraphNetwork(), torch.nn.Linear(network.width, assays.shape[1]))
fastdg.fit(model, train, fastdg.ERM(), epochs=int(sys.argv[2]) if len(sys.argv) > 2 else 15)
auroc = fastdg.evaluate(model, test)["auroc"]
print(f"AUROC on unseen scaffolds: {auroc:.3f}")
