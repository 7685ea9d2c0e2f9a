"""A learner turns encoded rows into a torch module. None knows what kind of file the rows came from."""

from fastdg.learners.blend import Blend
from fastdg.learners.forest import Forest
from fastdg.learners.learner import Learner
from fastdg.learners.linear import Linear
from fastdg.learners.network import Network

LEARNERS: dict[str, type[Learner]] = {kind.name: kind for kind in (Network, Linear, Forest, Blend)}
