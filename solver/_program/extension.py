"""The native extension, which the package can be imported without."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from solver._program import _native as native
else:
    try:
        from solver._program import _native as native
    except ImportError:
        native = None

BUILT = native is not None

__all__ = ["BUILT", "native"]
