"""Row-selective evaluation: compute a head's branches only where its selection reads them."""

from flashbev_det.selective.module import optimize
from flashbev_det.selective.plan import Plan

__all__ = ["Plan", "optimize"]
