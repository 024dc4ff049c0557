"""What the plots share: colours, sizes, axes and legends."""

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

BLUE, ORANGE, GREY = "#2563a8", "#d9730d", "#8a94a0"
_GRID_GREY = "#e8ebef"
MOST_CURVES = 10  # the palette's size; beyond this many classes, only the hardest are drawn
MOST_TICKS = 20  # more names than this along an axis would overlap
_MOST_LEVEL_TEXT = 45  # characters that fit along an axis without being slanted
POINTS = 300  # along a curve, which keeps a page small however many rows there are
# Characters of a user's text that fit in each place.
TICK_WIDTH = 18
LEGEND_WIDTH = 24
NAME_WIDTH = 30
AXIS_WIDTH = 40


def new_axes(ax: Axes | None, across: str, up: str) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(layout="constrained")
    ax.set_xlabel(across, parse_math=False)
    ax.set_ylabel(up, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color=_GRID_GREY)
    ax.set_axisbelow(True)
    return ax


def with_legend(ax: Axes, place: str = "best") -> Axes:
    """Names are set afterwards, since matplotlib would hide one such as "_a"."""
    drawn = [*ax.lines, *ax.collections, *ax.patches]
    handles = [each for each in drawn if _is_named(str(each.get_label() or ""))]
    if handles:
        blanks = [" "] * len(handles)
        legend = ax.legend(handles, blanks, loc=place, fontsize=8, edgecolor="none")  # type: ignore[call-overload]
        for text, handle in zip(legend.get_texts(), handles, strict=True):
            text.set(text=handle.get_label(), parse_math=False)
    return ax


def _is_named(label: str) -> bool:
    """By us, and not by matplotlib."""
    return bool(label) and not label.startswith(("_child", "_nolegend"))


def palette(size: int) -> list[ColorType]:
    if size <= 2:
        return list((BLUE, ORANGE)[:size])
    return [colormaps["tab10"](at % MOST_CURVES) for at in range(size)]


def ticks(size: int) -> range:
    return range(0, size, 1 + (size - 1) // MOST_TICKS)


def name_ticks(ax: Axes, names: list[str]) -> None:
    """Along the bottom, slanted if they would run into each other."""
    places = ticks(len(names))
    ax.set_xticks(places, [names[at] for at in places], parse_math=False)
    if sum(map(len, names[:MOST_TICKS])) > _MOST_LEVEL_TEXT:
        for text in ax.get_xticklabels():
            text.set(rotation=45, ha="right")
