"""A small graph isomorphism network, for molecules whose atoms and bonds are described by small integers.

fastdg train --data wilds:ogb-molpcba --backbone examples/nets/graph.py --no-pretrained
"""

import torch
from torch import nn

LARGEST_CODE, MOST_FIELDS = 128, 9


class GraphNetwork(nn.Module):
    """Takes a batch with PyG's fields: `x`, `edge_index`, `edge_attr`, `batch` and `num_graphs`."""

    def __init__(self, width: int = 128, depth: int = 3) -> None:
        super().__init__()
        self.width = width
        self.atoms, self.bonds = (nn.EmbeddingBag(MOST_FIELDS * LARGEST_CODE, width) for _ in range(2))
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.LayerNorm(width))
            for _ in range(depth)
        )

    def forward(self, graphs):
        def embedded(table, codes):
            return table(codes + LARGEST_CODE * torch.arange(codes.shape[1], device=codes.device))

        atoms, bonds, (source, target) = (
            embedded(self.atoms, graphs.x),
            embedded(self.bonds, graphs.edge_attr),
            graphs.edge_index,
        )
        for layer in self.layers:
            atoms = atoms + layer(atoms.index_add(0, target, (atoms[source] + bonds).relu().to(atoms.dtype)))
        sums = atoms.new_zeros(graphs.num_graphs, self.width).index_add(0, graphs.batch, atoms)
        return sums / 20  # about the atoms in a molecule


def build_feat_extract_net(dim_y, remove_last_layer):
    return GraphNetwork()
