"""Estimation from measurements that arrive over time. See docs/online.md."""

from .smoother import Smoother

__all__ = ["Smoother"]
