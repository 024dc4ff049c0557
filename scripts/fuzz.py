"""Feed the readers damaged files. Every outcome must be a result or a TorchlogitError.

python scripts/fuzz.py table --seconds 180
"""

import argparse
import random
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torchlogit
from torchlogit.data.loading import load_training
from torchlogit.fitting.single import fit_labelled
from torchlogit.options import config_file
from torchlogit.options.groups import Options, Run

ROOT = Path(__file__).parents[1]
WORDS = b"""
    , ; | " "" ' : # - + . e % $ ( [ ] { } & * ! ? ~ \\ 0 007 1e999 1e-999 99999999999999999999
    ` ^ / = nan inf NA null true 1,234 1.234,5 31/02/2024 2024-01-01T25:61 y qid: ^.*$
    \xff \xef\xbb\xbf \xd9\xa3 \xc2\xb2
"""
TOKENS = [*WORDS.split(), b"\n", b"\r", b"\t", b" ", b"\0", b"\n\n", b": "]
TABLE = b"""n,c,d,m,y
1.5,"a, b",13/01/2024,"1,234.5",yes
2,b,14/01/2024,7,no
,a,,8,no
-4,,02/03/2024,9,yes
"""
JSON_LINES = b"""{"n": 1.5, "c": "a", "d": "13/01/2024", "v": [1, 2], "t": ["p"], "y": "yes"}
{"n": 2, "c": null, "d": "14/01/2024", "v": [3, 4], "t": [], "y": "no"}
{"c": "b", "v": null, "t": ["p", "q"], "y": "no"}
"""
FORMULAS = [
    b"y ~ spline(n, 3) * c + log(`a b`) - 1",
    b"y ~ (. + bins(n, [2, 5.5]))^2 - c:n + poly(sqrt(n), degree=2) / C(`a b`)",
]
LIBSVM = b"+1 1:0.5 3:-1 # note\n-1 2:1e-3 qid:4\n+1\n-1 1:2 2:3 3:4\n"


def mutated(content: bytes, dice: random.Random) -> bytes:
    for _ in range(dice.choice([1, 1, 2, 3, 8])):
        at, other = (dice.randrange(len(content) + 1) for _ in range(2))
        insert = dice.choice(
            [dice.choice(TOKENS)] * 4 + [b"", dice.randbytes(1), content[other : other + 20]]
        )
        content = content[:at] + insert + content[at + dice.choice([0, 0, 1, len(insert), 5]) :]
    return content


def train_and_score(file: Path, clean: Path) -> None:
    options = Options(target=None if file.suffix == ".libsvm" else "y")
    for data, new in ((clean, file), (file, file)):
        try:
            fitted = fit_labelled(load_training(data, None, options), options)
            assert fitted.predict_proba(new).isfinite().all()
            fitted.evaluate(new)
        except torchlogit.TorchlogitError:
            continue


def load_config(file: Path, clean: Path) -> None:
    run = Run.of(config_file.load(file))
    assert Run.of(config_file.parse(config_file.dump(run), "saved")).threshold == run.threshold


def fit_formula(file: Path, clean: Path) -> None:
    rows = {"n": range(1, 13), "c": ["a", "b", "c"] * 4, "a b": [0.5, 2] * 6, "y": [0, 1, 1, 0] * 3}
    fitted = torchlogit.fit(rows, formula=file.read_text(errors="replace"))
    assert fitted.predict_proba(rows).isfinite().all()


def load_model(file: Path, clean: Path) -> None:
    assert torchlogit.load(file).weight.equal(torchlogit.load(clean).weight)


TARGETS: dict[str, tuple[str, list[bytes], Callable[[Path, Path], None]]] = {
    "table": (
        ".csv",
        [TABLE, TABLE.replace(b",", b";").replace(b".", b","), TABLE.replace(b",", b"  ")],
        train_and_score,
    ),
    "jsonl": (".jsonl", [JSON_LINES], train_and_score),
    "libsvm": (".libsvm", [LIBSVM, LIBSVM.replace(b"+1", b"1,2")], train_and_score),
    "formula": (".txt", FORMULAS, fit_formula),
    "config": (
        ".yaml",
        [f.read_bytes() for f in sorted(ROOT.glob("configs/*"))]
        + [config_file.dump(Run()).encode()],
        load_config,
    ),
    "model": (
        ".safetensors",
        [f.read_bytes() for f in sorted(ROOT.glob("tests/fixtures/*/*.safetensors"))],
        load_model,
    ),
}


def fuzz(name: str, seeds: range, seconds: float) -> tuple[int, dict[str, bytes]]:
    """How many inputs were tried, and one for each kind of crash."""
    suffix, samples, use = TARGETS[name]
    crashes, deadline, tried = {}, time.monotonic() + seconds, 0
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        file, clean = Path(folder, f"damaged{suffix}"), Path(folder, f"clean{suffix}")
        while tried < len(seeds) and time.monotonic() < deadline:
            dice, tried = random.Random(seeds[tried]), tried + 1
            clean.write_bytes(sample := dice.choice(samples))
            file.write_bytes(content := mutated(sample, dice))
            try:
                use(file, clean)
            except torchlogit.TorchlogitError:
                continue
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # a panic in polars is not an Exception
                crashes.setdefault(repr(error)[:100], content)
    return tried, crashes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    tried, crashes = fuzz(arguments.target, range(arguments.seed, 2**40), arguments.seconds)
    for error, content in crashes.items():
        print(error, content[:400], sep="\n    ")
    print(f"{tried:,} inputs, {len(crashes)} kinds of crash")
    raise SystemExit(bool(crashes))
