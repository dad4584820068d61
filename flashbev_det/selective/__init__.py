"""Row-selective evaluation runs a head's branches only on the rows that its top-k or threshold selects.

A row is the feature vector of one BEV cell or query. `graph` exports a module's graph, `proof` finds the
values that can be deferred (computed after the selection, on the selected rows only), `merging` joins
branches of one shape, `rewrite` builds the graph that evaluates them, and `plan` reports the outcome. `reads`
defines the terms that they share.
"""

from flashbev_det.selective.module import optimize
from flashbev_det.selective.plan import Plan

__all__ = ["Plan", "optimize"]
