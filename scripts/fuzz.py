"""Feed the readers damaged files. Every outcome must be a result or a TorchlogitError.

python scripts/fuzz.py table --seconds 180

If a library ends the process, the input is still in the temporary folder, as fuzz-*/damaged.*.
"""

import argparse
import bz2
import gzip
import io
import lzma
import random
import sys
import tempfile
import time
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import sparse

import torchlogit
from torchlogit.data.labels.loading import load_training
from torchlogit.fitting.single import fit_labelled
from torchlogit.options import config_file
from torchlogit.options.groups import Options, Run

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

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


def overwritten(content: bytes, dice: random.Random) -> bytes:
    """A binary format finds its parts by their places, so most damage must not move them."""
    changed = bytearray(content)
    for _ in range(dice.choice([1, 1, 2, 5])):
        changed[dice.randrange(len(changed))] = dice.choice([0, 1, 127, 255, dice.randrange(256)])
    return mutated(content, dice) if dice.random() < 0.1 else bytes(changed)


def repacked(content: bytes, dice: random.Random) -> bytes:
    """Damage one member of a zip archive, whose checksums would stop most other damage early."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    chosen = dice.choice([name for name in members if "theme" not in name and "Props" not in name])
    members[chosen] = dice.choice([mutated, overwritten])(members[chosen], dice)
    return overwritten(content, dice) if dice.random() < 0.3 else zipped(members)


def zipped(members: dict[str, bytes]) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def written(write: Callable[..., object], *arguments: object, **keywords: object) -> bytes:
    write(file := io.BytesIO(), *arguments, **keywords)
    return file.getvalue()


def train_and_score(file: Path, clean: Path) -> None:
    options = Options(target=None if file.suffix in (".libsvm", ".npz") else "y")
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


class Target(NamedTuple):
    samples: list[tuple[str, bytes]]  # each with its suffix
    use: Callable[[Path, Path], None] = train_and_score
    damage: Callable[[bytes, random.Random], bytes] = mutated


def files_of(pattern: str) -> list[tuple[str, bytes]]:
    return [(file.suffix, file.read_bytes()) for file in sorted(ROOT.glob(pattern))]


CELLS = pl.read_ndjson(JSON_LINES).with_columns(pl.col("d").str.to_date("%d/%m/%Y"))
FRAME = CELLS.with_columns(pl.col("c").cast(pl.Categorical))
SPELLINGS = [TABLE, TABLE.replace(b",", b";").replace(b".", b","), TABLE.replace(b",", b"  ")]
COMPRESSED = {
    ".csv.gz": gzip.compress(TABLE, mtime=0),
    ".csv.bz2": bz2.compress(TABLE),
    ".csv.xz": lzma.compress(TABLE),
    ".csv.zst": zstd.compress(TABLE),
    ".zip": zipped({"rows.csv": TABLE}),
}
ARROW = [
    written(FRAME.write_ipc),
    written(FRAME.write_ipc, compression="zstd"),
    written(FRAME.write_ipc_stream),
]
NPZ = [
    written(np.savez, x=np.eye(4), y=[0, 1, 0, 1]),
    written(sparse.save_npz, sparse.csr_array(np.eye(4))),
]
TARGETS = {
    "table": Target([(".csv", each) for each in SPELLINGS]),
    "jsonl": Target([(".jsonl", JSON_LINES)]),
    "libsvm": Target([(".libsvm", LIBSVM), (".libsvm", LIBSVM.replace(b"+1", b"1,2"))]),
    "compressed": Target([*COMPRESSED.items()], damage=overwritten),
    "workbook": Target([(".xlsx", written(CELLS.drop("v", "t").write_excel))], damage=repacked),
    "arrow": Target([(".arrow", each) for each in ARROW], damage=overwritten),
    "parquet": Target(
        [(".parquet", written(FRAME.write_parquet, compression="uncompressed"))], damage=overwritten
    ),
    "npz": Target([(".npz", each) for each in NPZ], damage=repacked),
    "formula": Target([(".txt", each) for each in FORMULAS], fit_formula),
    "config": Target(
        [*files_of("configs/*"), (".yaml", config_file.dump(Run()).encode())], load_config
    ),
    "model": Target(files_of("tests/fixtures/*/*.safetensors"), load_model),
}


def fuzz(name: str, seeds: Sequence[int], seconds: float) -> tuple[int, dict[str, int]]:
    """How many inputs were tried, and the seed of one for each kind of crash."""
    samples, use, damage = TARGETS[name]
    crashes, deadline, tried = {}, time.monotonic() + seconds, 0
    with (
        tempfile.TemporaryDirectory(prefix="fuzz-") as folder,
        warnings.catch_warnings(action="ignore"),
    ):
        while tried < len(seeds) and time.monotonic() < deadline:
            dice, tried = random.Random(seeds[tried]), tried + 1
            suffix, sample = dice.choice(samples)
            file, clean = Path(folder, f"damaged{suffix}"), Path(folder, f"clean{suffix}")
            clean.write_bytes(sample)
            file.write_bytes(damage(sample, dice))
            try:
                use(file, clean)
            except torchlogit.TorchlogitError:
                continue
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # a panic in polars is not an Exception
                crashes.setdefault(repr(error)[:100], seeds[tried - 1])
    return tried, crashes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    tried, crashes = fuzz(arguments.target, range(arguments.seed, 2**40), arguments.seconds)
    for error, seed in crashes.items():
        print(f"--seed {seed}: {error}")
    print(f"{tried:,} inputs, {len(crashes)} kinds of crash")
    raise SystemExit(bool(crashes))
