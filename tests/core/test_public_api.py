"""Whatever was public stays usable as it was."""

import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated

import pytest
import typer

from public_api import breaks, commands_of, described, read, record, surface


@pytest.fixture(scope="module")
def current():
    return surface()


def test_nothing_public_has_broken(current):
    problems = breaks(read(), current)
    assert not problems, "\n".join(problems)


def test_additions_are_recorded(current):
    added = sorted(name + text for name, text in current.items() - read().items())
    assert not added, "\n".join(["Run `python tests/public_api.py` to record:", *added])


def changes(old, new):
    return breaks(*(described("anyquant.x", each, __name__) for each in (old, new)))


@pytest.mark.parametrize(
    ("new", "problem"),
    [
        (lambda a, b=(1, 2), *, c=None, **options: 0, None),
        (lambda a=0, b=(1, 2), d=3, c=None, *, e=4, **others: 0, None),
        (lambda a, *, c=None, **options: 0, "b is gone"),
        (lambda a, b=(1, 2), *, renamed=None, **options: 0, "c is gone"),
        (lambda a, b=(1, 2), *, c=None: 0, "**args is gone"),
        (lambda a, d=3, b=(1, 2), *, c=None, **options: 0, "b has moved"),
        (lambda a, *, b=(1, 2), c=None, **options: 0, "b has moved"),
        (lambda a, /, b=(1, 2), *, c=None, **options: 0, "a can no longer be given by name"),
        (lambda a, b, *, c=None, **options: 0, "b is now required"),
        (lambda a, b=(1, 2), *, c=None, d, **options: 0, "d is new, and required"),
        (lambda a, b=(1, 2), *, c=0, **options: 0, "the default of c was None, and is 0"),
    ],
)
def test_a_changed_signature_is_judged(new, problem):
    found = changes(lambda a, b=(1, 2), *, c=None, **options: 0, new)
    assert found == ([f"anyquant.x: {problem}"] if problem else [])


def test_changed_classes_are_judged():
    class Old(ABC):
        def __init__(self):
            self.count = 0

        @property
        def size(self):
            return 0

        @abstractmethod
        def run(self, x): ...

    @dataclass
    class New(ABC):
        added: int

        def size(self):
            return 0

        def run(self, x, y=0):
            return 0

        @abstractmethod
        def stop(self): ...

    assert sorted(changes(Old, New)) == [
        "anyquant.x.count is gone",
        "anyquant.x.size was a field, and is ()",
        "anyquant.x.stop must now be implemented by every subclass",
        "anyquant.x: added is new, and required",
    ]

    class Refusal(ValueError): ...

    class OtherRefusal(TypeError): ...

    assert changes(Refusal, OtherRefusal) == ["anyquant.x is ValueError is gone"]
    assert len(changes(enum.Enum("Old", {"A": 1, "B": 2}), enum.Enum("New", {"A": 3}))) == 2


def test_changed_commands_are_judged():
    def commands(run):
        app = typer.Typer()
        app.command("run")(run)
        app.command("list")(lambda: 0)
        return commands_of(app)

    def old(source: str, seq_len: int = 1, bits: int = 4): ...

    def new(source: str, seq_len: Annotated[int, typer.Option("--length")] = 1, bits: int = 8): ...

    assert breaks(commands(old), commands(new)) == [
        "command run: --seq-len is gone",
        "command run: the default of --bits was 4, and is 8",
    ]


def test_a_break_is_recorded_only_once_the_snapshot_is_deleted(tmp_path, current):
    path = tmp_path / "api.txt"
    record(current, path)
    record(current | {"anyquant.new": "(x)"}, path)
    assert read(path) == current | {"anyquant.new": "(x)"}
    with pytest.raises(SystemExit, match=r"anyquant\.new is gone"):
        record(current, path)
    assert "anyquant.new" in read(path)
    path.unlink()
    record(current, path)
    assert read(path) == current
