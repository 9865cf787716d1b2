"""Fixer, the single-step diffusion model that cleans rendered images. See docs/fixer.md."""

from typing import TYPE_CHECKING, Any

from odyssey_jax.errors import import_extra

if TYPE_CHECKING:
    from render_bridge.fixer.refiner import Fixer

__all__ = ["Fixer"]


def __getattr__(name: str) -> Any:
    """Load torch on first use, so that `odyssey --help` does not."""
    if name != "Fixer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_extra("torch", "render")
    from render_bridge.fixer.refiner import Fixer

    return Fixer
