"""Figures that need no pyplot."""

import io

from matplotlib.figure import Figure


class InlineFigure(Figure):
    """A notebook shows it even before `%matplotlib inline` or pyplot has been used."""

    def _repr_png_(self) -> bytes:
        self.savefig(stream := io.BytesIO(), format="png")
        return stream.getvalue()
