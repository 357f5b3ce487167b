"""The base of figures and charts: an SVG that displays in a notebook and can be exported."""

from __future__ import annotations

import base64
import html
import math
import os
import re
import threading
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar

from explorer import forks
from explorer.errors import ExplorerError
from explorer.files import write_atomically

# Matplotlib's settings and fonts are global, and a widget draws on several threads.
MATPLOTLIB_LOCK = forks.released_in_child(threading.RLock())
_MAX_PIXELS = 150e6
_NOTEBOOK_PIXELS = 4e6
_NOTEBOOK_WIDTH = 820  # pixels
_SIZE = re.compile(r'width="[\d.]+pt" height="[\d.]+pt"')
_IN_DARK_THEME = (
    '<style>:is([data-jp-theme-light="false"], .vscode-dark) .explorer-picture '
    "{ filter: invert(0.93) hue-rotate(180deg) }</style>"
)


def themed_image(data: bytes, mime_type: str, width: float, description: str) -> str:
    """Returns the HTML of a light picture that turns dark with the notebook."""
    source = f"data:{mime_type};base64,{base64.b64encode(data).decode()}"
    attributes = f'alt="{html.escape(description)}" width="{width:.0f}" src="{source}"'
    return f'{_IN_DARK_THEME}<img class="explorer-picture" {attributes}>'


@dataclass(frozen=True, eq=False, repr=False)
class SvgPicture:
    FORMATS: ClassVar[tuple[str, ...]] = ("svg", "pdf", "png")

    svg: str
    width: float  # in points
    height: float

    def to_svg(self) -> str:
        return self.svg

    def to_pdf(self) -> bytes:
        """Returns a one-page PDF of the picture's size, with selectable text and embedded fonts."""
        import vl_convert

        return vl_convert.svg_to_pdf(self._unitless())

    def to_png(self, dpi: float = 200) -> bytes:
        if not isinstance(dpi, Real) or not 1 <= dpi < math.inf:
            raise ExplorerError(f"dpi= must be a number, 1 or more, and is {dpi!r}.")
        if dpi > (most := self._dpi_for(_MAX_PIXELS)):
            raise ExplorerError(
                f"At {dpi:g} dpi the picture has over {_MAX_PIXELS / 1e6:g} million pixels. "
                f"Use at most {int(most)} dpi, or save it as SVG or PDF."
            )
        import vl_convert

        return vl_convert.svg_to_png(self._unitless(), ppi=float(dpi))

    def to_bytes(self, format: str, dpi: float = 200) -> bytes:
        if format not in self.FORMATS:
            raise ExplorerError(f"The format {format!r} is unknown. Use {', '.join(self.FORMATS)}.")
        if format == "svg":
            return self.svg.encode()
        return self.to_pdf() if format == "pdf" else self.to_png(dpi)

    def save(self, path: str | os.PathLike[str], dpi: float = 200) -> Path:
        """Saves in the format that the suffix names. On failure, an existing file is unchanged."""
        write_atomically(path, self.to_bytes(self.format_of(path), dpi))
        return Path(path)

    @classmethod
    def format_of(cls, path: str | os.PathLike[str]) -> str:
        if not isinstance(path, str | os.PathLike):
            raise ExplorerError(f"A picture is saved to a path, not to {path!r}. See to_png().")
        suffix = Path(path).suffix.lower()[1:]
        format = "dot" if suffix == "gv" else suffix
        if format not in cls.FORMATS:
            known = ", ".join(f".{name}" for name in cls.FORMATS)
            raise ExplorerError(f"{Path(path).name!r} has no known suffix. Use one of {known}.")
        return format

    def _dpi_for(self, pixels: float) -> float:
        return 72 * math.sqrt(pixels / (self.width * self.height))

    def _unitless(self) -> str:
        """Returns the SVG without units: the converter uses 72 dpi, but takes 1pt as 4/3px."""
        return self.svg.replace('pt"', '"', 2)

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, str], dict[str, Any]]:
        """Includes a PNG, because an untrusted notebook ignores SVG."""
        png = self.to_png(max(1, min(144, self._dpi_for(_NOTEBOOK_PIXELS))))
        scale = min(4 / 3, _NOTEBOOK_WIDTH / self.width)  # JupyterLab would cut a wider SVG off
        width, height = round(self.width * scale), round(self.height * scale)
        svg = _SIZE.sub(f'width="{width}" height="{height}"', self.svg, count=1)
        data = {"image/svg+xml": svg, "image/png": base64.b64encode(png).decode()}
        return {**data, "text/plain": repr(self)}, {"image/png": {"width": width}}
