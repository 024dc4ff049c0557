"""Distance from the optimum against time."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.race import GAP, Race

PEERS = ["newton-cholesky", "newton-cg", "lbfgs", "glum", "liblinear", "liblinear-dual", "saga"]
PEERS += ["cyanure", "LIBLINEAR"]


def draw(races: dict[str, Race], path: Path) -> None:
    shown = list(races.items())[:4]
    figure = Figure((3.2 * len(shown), 3.9), layout="constrained")
    axes, lines = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0], {}
    for ax, (name, race) in zip(axes, shown, strict=True):
        curves = {"torchlogit": race.trace}
        curves |= {peer: [run[1:] for run in runs] for peer, runs in race.runs.items()}
        for label, points in curves.items():
            seconds, gaps = zip(
                *((s, max(value / race.best - 1, 1e-9)) for s, value in points), strict=True
            )
            name_of_peer, _, variant = label.partition(" ")
            colour = "black" if label == "torchlogit" else f"C{PEERS.index(name_of_peer)}"
            (lines[label],) = ax.loglog(seconds, gaps, ".--" if variant else ".-", color=colour)
        ax.axhline(GAP, color="grey", linestyle=":")
        ax.set(title=name, xlabel="seconds")
        ax.tick_params(which="minor", labelbottom=False)
    axes[0].set_ylabel("relative distance from the optimum")
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(path, dpi=90)
