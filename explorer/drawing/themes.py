"""Colour themes. A colour never says more than the label does, and ramps go by lightness."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Theme:
    paper: str  # the background
    ink: str  # text
    muted: str  # captions and shapes
    line: str
    accent: str  # kernels' frames and marked nodes
    frames: tuple[str, str]  # fills of clusters, alternating as they nest
    frame_line: str
    roles: Mapping[str, str]
    ramp: tuple[str, ...]  # from low to high
    categories: tuple[str, ...]
    stroke: float = 1.1
    badges: tuple[str, str] = ("#005a9c", "#d55e00")  # for frozen and trainable weights


def _roles(fills: str) -> dict[str, str]:
    names = "weights norm activation attention pool embedding block op end"
    return dict(zip(names.split(), fills.split(), strict=True))


# The hues are tints and shades of Okabe and Ito's palette for colour-blind readers.
_LIGHT = Theme(
    paper="#ffffff",
    ink="#15191e",
    muted="#454d57",
    line="#39414b",
    accent="#b04a00",
    frames=("#f4f5f7", "#ffffff"),
    frame_line="#959da8",
    roles=_roles("#cbe4f6 #faf4c4 #cdece0 #fbddb0 #f2dbe8 #f8d6c6 #dedff3 #eceef1 #ffffff"),
    ramp=("#fff7e3", "#fde3a7", "#fbc267", "#e88532", "#9c3d05"),
    categories=("#b7dcf5", "#f9cf8a", "#a5dfcb", "#ebc3d9", "#f7f0a0", "#d5d8dd"),
)

THEMES = {
    "light": _LIGHT,
    "dark": Theme(
        paper="#14171c",
        ink="#f3f5f7",
        muted="#ccd2da",
        line="#b6bec9",
        accent="#ffb454",
        frames=("#1f242b", "#14171c"),
        frame_line="#6f7986",
        roles=_roles("#17466a #4d4818 #12503f #664310 #5a2f49 #68341a #383b66 #303640 #14171c"),
        ramp=("#2b2620", "#54391a", "#854f12", "#e0902b", "#ffd98a"),
        categories=("#145183", "#7a4d08", "#0d5a44", "#6d3356", "#56510f", "#444b56"),
    ),
    "print": Theme(
        paper="#ffffff",
        ink="#000000",
        muted="#262626",
        line="#000000",
        accent="#000000",
        frames=("#f7f7f7", "#ffffff"),
        frame_line="#666666",
        roles=_roles("#d9d9d9 #ffffff #ffffff #c4c4c4 #ededed #d9d9d9 #e6e6e6 #ffffff #ffffff"),
        ramp=("#ffffff", "#e0e0e0", "#b8b8b8", "#6b6b6b", "#303030"),
        categories=("#ffffff", "#d4d4d4", "#a8a8a8", "#595959", "#ebebeb", "#262626"),
        badges=("#000000", "#000000"),
    ),
    # A projector washes out tints and thin lines.
    "projector": replace(
        _LIGHT,
        ink="#000000",
        muted="#000000",
        line="#000000",
        frames=("#ebedf0", "#ffffff"),
        frame_line="#3d444d",
        roles=_roles("#93cdf3 #f6ec72 #8adbbf #f7c162 #e9b0cf #f5ab85 #bfc1ee #dcdfe4 #ffffff"),
        stroke=1.9,
    ),
}


def luminance(colour: str) -> float:
    """Returns WCAG's relative luminance."""
    components = (int(colour[i : i + 2], 16) / 255 for i in (1, 3, 5))
    red, green, blue = (
        c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in components
    )
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def blended(colour: str, other: str, share: float) -> str:
    """Returns a mix with this share of the first colour."""
    pairs = zip(bytes.fromhex(colour[1:]), bytes.fromhex(other[1:]), strict=True)
    return "#" + bytes(round(a * share + b * (1 - share)) for a, b in pairs).hex()


def ink_on(fill: str) -> str:
    """Returns black or white, whichever is easier to read on this fill."""
    return "#000000" if luminance(fill) > 0.18 else "#ffffff"
