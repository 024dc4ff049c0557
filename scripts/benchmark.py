"""Time torchlogit against its peers. docs/benchmarks.md has the rules and the current figures.

python scripts/benchmark.py                    # everything; over an hour on two cores
python scripts/benchmark.py real interfaces    # two groups
python scripts/benchmark.py adult tall         # two problems
"""

import argparse
import os
import platform
import warnings
from importlib.metadata import version
from pathlib import Path

# Where set, these hold NumPy to an old processor's kernels, which would slow only the peers.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)


#: The ratio to the fastest peer that each race aims for.
TARGETS = {"fashion": 12, "meanings": 6, "glosses": 25, "reviews": 3, "flights": 12, "adult": 2.5}
TARGETS |= {"spambase": 2, "sms": 1.5, "voices": 1.5}
TARGETS |= {"tall": 10, "wide": 8, "probe": 20, "text": 8}
DEFAULT = "default_"  # before a problem's name, for the call with no keywords
PACKAGES = ("torch", "scikit-learn", "glum", "cyanure", "liblinear-multicore")


def main() -> None:
    from benchmarks import (
        chart,
        commands,
        cores,
        default_call,
        formulas,
        interfaces,
        judging,
        many,
        models,
        probes,
        real_data,
        resources,
        searches,
        sureness,
        tasks,
    )
    from benchmarks.race import race
    from benchmarks.workloads import SYNTHETIC

    timings = interfaces.ALL | searches.ALL | many.ALL | models.ALL | judging.ALL
    timings |= sureness.ALL | commands.ALL
    timings["adult_formula"] = formulas.adult_formula, 3
    timings["first_block"] = probes.first_block, 1
    others = tasks.ALL | resources.ALL | cores.ALL | probes.ALL
    others |= {"splines": formulas.splines}
    others |= {"loo": sureness.loo, "forms": sureness.forms}
    groups = {
        "real": list(real_data.PROBLEMS),
        "default": [f"{DEFAULT}{name}" for name in default_call.NAMES],
        "synthetic": list(SYNTHETIC),
        "interfaces": list(interfaces.ALL),
        "searches": list(searches.ALL),
        "many": list(many.ALL),
        "models": list(models.ALL),
        "sureness": [*sureness.ALL, "loo", "forms"],
        "probes": [*probes.ALL, "first_block"],
        "formulas": ["adult_formula", "splines"],
        "judging": list(judging.ALL),
        "commands": list(commands.ALL),
        "others": list(tasks.ALL | resources.ALL | cores.ALL),
    }
    arguments = parse(groups)
    warnings.simplefilter("ignore")
    packages = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    print(f"{processor()}, {os.cpu_count()} cores; {packages}\n")
    print("| name | work | torchlogit | fastest peer | ratio | target |\n" + "| --- " * 6 + "|")
    races = {}
    for name in arguments.names:
        if name in others:
            line = f"{name}: {others[name]()}"
        elif name.startswith(DEFAULT):
            workload = real_data.workload(name.removeprefix(DEFAULT))
            line = default_call.row(name, workload, arguments.longest, arguments.peer)
        elif name in timings:
            timing, target = timings[name]
            line = timing().row(name, target)
        else:
            workload = SYNTHETIC[name]() if name in SYNTHETIC else real_data.workload(name)
            races[name] = race(
                workload, arguments.longest, arguments.peer, traced=bool(arguments.chart)
            )
            line = races[name].result().row(name, TARGETS.get(name))
        print(line, flush=True)
    if arguments.chart:
        chart.draw(races, arguments.chart)


def parse(groups: dict[str, list[str]]) -> argparse.Namespace:
    """With each group's name replaced by those of its members."""
    known = [*groups, *(name for names in groups.values() for name in names)]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"any of: {' '.join(known)}")
    parser.add_argument("--data", help="folder with adult_train.csv, spambase.csv and sms_spam.tsv")
    parser.add_argument("--chart", type=Path, help="draw distance from the optimum against time")
    parser.add_argument("--longest", type=float, default=200, help="seconds for one run of a peer")
    parser.add_argument("--peer", action="append", default=[], help="race only these; repeatable")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"unknown benchmark: {' '.join(unknown)}")
    if arguments.data:
        os.environ["TORCHLOGIT_DATA"] = arguments.data
    arguments.names = [
        each for name in arguments.names or groups for each in groups.get(name, [name])
    ]
    return arguments


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(models, platform.processor())


if __name__ == "__main__":
    main()
