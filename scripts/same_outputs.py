"""Check that the working tree writes the same bytes as a git revision.

    python scripts/same_outputs.py REVISION [--keep FOLDER] [--only PATTERN ...]

Each side runs the cases of output_cases.py in a process of its own, with the entry points of its
own pyproject.toml. The exit status is 1 if a case differs or fails on either side. This needs the
llm, gguf and onnx extras.
"""

import argparse
import filecmp
import fnmatch
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from output_cases import CASES, is_done

ROOT = Path(__file__).resolve().parents[1]
WORKER = Path(__file__).with_name("output_cases.py")
# The list of an output's own files is newer than the first release.
IGNORED = {".anyquant-files.json"}


def git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


def extract(commit: str, tree: Path) -> None:
    """Extract a commit once. Numba keeps its compiled kernels beside the source, for later runs."""
    if not tree.exists():
        draft = tree.with_name("draft")
        with tarfile.open(fileobj=io.BytesIO(git("archive", commit))) as archive:
            archive.extractall(draft, filter="data")
        draft.rename(tree)


def environment_for(tree: Path, metadata: Path) -> dict[str, str]:
    """The environment in which Python finds a tree's code and only that tree's entry points.

    Of two distributions with one name, Python reads the entry points of the first on its path.
    """
    settings = tomllib.loads((tree / "pyproject.toml").read_text(encoding="utf-8"))
    project = settings["project"]
    info = metadata / f"anyquant-{project['version']}.dist-info"
    info.mkdir(parents=True)
    fields = ["Metadata-Version: 2.1", "Name: anyquant", f"Version: {project['version']}"]
    points = [f"{name} = {module}" for name, module in project["entry-points"]["anyquant"].items()]
    (info / "METADATA").write_text("\n".join(fields), encoding="utf-8")
    (info / "entry_points.txt").write_text("\n".join(["[anyquant]", *points]), encoding="utf-8")
    sources = [tree / name for name in settings["tool"]["setuptools"]["packages"]["find"]["where"]]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [metadata, *sources])),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TQDM_DISABLE": "1",
    }


def worker(*arguments: object) -> list[str]:
    return [sys.executable, str(WORKER), *map(str, arguments)]


def files_in(folder: Path) -> set[str]:
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name not in IGNORED)
    return {path.relative_to(folder).as_posix() for path in paths}


def differences(case: str, before: Path, after: Path) -> list[str]:
    sides = {"the revision": before, "the working tree": after}
    if failed := [side for side, results in sides.items() if not is_done(case, results)]:
        return [f"failed in {side}" for side in failed]
    before, after = before / case, after / case
    old, new = files_in(before), files_in(after)
    changed = [name for name in old & new if not filecmp.cmp(before / name, after / name, False)]
    return [
        *(f"{name} differs" for name in sorted(changed)),
        *(f"{name} is missing" for name in sorted(old - new)),
        *(f"{name} is new" for name in sorted(new - old)),
    ]


def compare(commit: str, cases: list[str], folder: Path, scratch: Path) -> bool:
    """Run both sides, print a line for each case, and return whether all are the same."""
    tree, inputs, before, after = (folder / name for name in ("tree", "inputs", "before", "after"))
    folder.mkdir(parents=True, exist_ok=True)
    extract(commit, tree)
    theirs, ours = environment_for(tree, scratch / "old"), environment_for(ROOT, scratch / "new")
    if not inputs.exists():
        subprocess.run(worker("build", scratch / "inputs"), env=theirs, check=True)
        shutil.move(scratch / "inputs", inputs)

    if after.exists():
        shutil.rmtree(after)
    runs = [subprocess.Popen(worker("run", ROOT, inputs, after, *cases), env=ours)]
    if due := [case for case in cases if not is_done(case, before)]:
        runs.append(subprocess.Popen(worker("run", tree, inputs, before, *due), env=theirs))
    statuses = [run.wait() for run in runs]

    found = {case: differences(case, before, after) for case in cases}
    for case, problems in found.items():
        print(f"{case}: {'; '.join(problems) or 'same'}")
    print(f"{sum(not problems for problems in found.values())} of {len(cases)} cases are the same.")
    return not any(statuses) and not any(found.values())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("revision", help="a commit, tag or branch")
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="FOLDER",
        help="keep the models and both sides' results in FOLDER/COMMIT, so that later runs do only "
        "the working tree's side; delete that folder after upgrading a dependency",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        default=["*"],
        metavar="PATTERN",
        help="run only the cases whose names match, such as 'gguf-*'",
    )
    options = parser.parse_args()
    for pattern in options.only:
        if not fnmatch.filter(CASES, pattern):
            parser.error(f"no case matches {pattern!r}; the cases are {', '.join(CASES)}")
    cases = [case for case in CASES if any(fnmatch.fnmatch(case, own) for own in options.only)]
    try:
        commit = git("rev-parse", "--verify", f"{options.revision}^{{commit}}").decode().strip()
    except subprocess.CalledProcessError:
        parser.error(f"git knows no commit {options.revision!r}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve() / commit[:12]
        return 0 if compare(commit, cases, folder, Path(scratch)) else 1


if __name__ == "__main__":
    sys.exit(main())
