"""Pictures of pose graphs, scenes and solves. They need the extra `[plot]`.

Each function draws on the matplotlib axes `ax`, or else on a new figure that pyplot does not hold, and returns the
figure. Titles are plain text.
"""

from ._geometry import ellipses, graph, scene
from ._solve import convergence, sparsity

__all__ = ["convergence", "ellipses", "graph", "scene", "sparsity"]
