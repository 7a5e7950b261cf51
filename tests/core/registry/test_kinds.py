"""A plugin declares a kind of entry, and other plugins register entries of it."""

from types import SimpleNamespace

import pytest

import anyquant as aq
from anyquant import extend as ax
from installed_plugins import python_with_plugins

DECLARER = """
import anyquant as aq
from anyquant import extend as ax
aq.get_scheme("int8")

@aq.hookimpl
def anyquant_kinds(declare):
    class Specs:
        @ax.entry_kind("a function")
        def anyquant_greeters(register): ...

    declare(Specs)
"""
GREETER = """
import anyquant as aq

@aq.hookimpl
def anyquant_greeters(register):
    register("Loud", lambda: str.upper)
"""
GREET = "from anyquant import extend as ax; print(ax.entries('greeters')['loud']('hi'))"


def declarer(name="greeters", **options):
    def specification(register): ...

    specification.__name__ = f"anyquant_{name}"
    marked = ax.entry_kind("a function", **options)(specification)
    specs = SimpleNamespace(**{specification.__name__: marked})
    return SimpleNamespace(anyquant_kinds=aq.hookimpl(lambda declare: declare(specs)))


def greeter(**options):
    hook = aq.hookimpl(lambda register: register("loud", lambda: str.upper), **options)
    return SimpleNamespace(anyquant_greeters=hook)


@pytest.mark.parametrize("names", [("first", "second"), ("second", "first")])
@pytest.mark.parametrize("start", ["pass", "import first", "import second"])
def test_the_order_of_entry_points_and_of_imports_does_not_matter(tmp_path, names, start):
    modules = dict(zip(names, (DECLARER, GREETER), strict=True))
    result = python_with_plugins(tmp_path, "-c", f"{start}; {GREET}", **modules)
    assert result.stdout == "HI\n", result.stderr
    assert "first" not in result.stderr
    assert "second" not in result.stderr


def test_an_optional_hook_waits_for_a_later_plugin(tmp_path):
    optional = GREETER.replace("hookimpl", "hookimpl(optionalhook=True)")
    assert python_with_plugins(tmp_path, "-c", GREET, a=optional, b=DECLARER).stdout == "HI\n"


def test_a_declared_kind_takes_entries_at_run_time_and_checks_them():
    with ax.use_plugin(declarer(), "host"), ax.use_plugin(greeter(), "guest"):
        aq.register("greeter", "quiet", str.lower)
        assert list(ax.entries("greeters").items()) == [("loud", str.upper), ("quiet", str.lower)]
        with pytest.raises(aq.OptionError, match="takes a function, not 3"):
            aq.register("greeter", "three", 3)
        with pytest.raises(aq.PluginError, match="belongs to plugin 'guest'"):
            aq.register("greeter", "loud", str.title)


def test_a_kind_ends_with_the_block_that_declared_it():
    for name in ("host", "another host"):
        with ax.use_plugin(declarer(), name):
            assert ax.entries("greeters") == {}
            aq.register("greeter", "quiet", str.lower)
    with pytest.raises(aq.OptionError, match="kind cannot be 'greeters'"):
        ax.entries("greeters")


@pytest.mark.parametrize(("name", "singular"), [("formats", "other"), ("layouts", "format")])
def test_a_kind_of_another_plugin_is_refused_and_keeps_its_entries(name, singular):
    with (
        pytest.raises(aq.PluginError, match="the kind 'formats' belongs to plugin 'core'"),
        ax.use_plugin(declarer(name, singular=singular), "host"),
    ):
        pass
    assert aq.get_format("int8") == aq.Int(8)


def test_a_declaration_without_a_kind_is_refused():
    plugin = SimpleNamespace(anyquant_kinds=aq.hookimpl(lambda declare: declare(object)))
    with pytest.raises(aq.PluginError, match="@entry_kind"), ax.use_plugin(plugin, "host"):
        pass


def test_a_hook_of_no_kind_is_refused_unless_it_is_optional():
    with (
        pytest.raises(aq.PluginError, match="no plugin declares the hook 'anyquant_greeters'"),
        ax.use_plugin(greeter(), "guest"),
    ):
        pass
    with ax.use_plugin(greeter(optionalhook=True), "guest"):
        pass
