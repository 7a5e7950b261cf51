"""Takes a model's stages in the order they run, for one quantized model or several in turns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import repeat

from anyquant.errors import some_of
from anyquant.scheme import Scheme
from anyquant_plugins.models.calibration.driver import Calibrated, Driver, Rescaled, Turn
from anyquant_plugins.models.calibration.layer_method import LayerMethod
from anyquant_plugins.models.calibration.memory import Memory
from anyquant_plugins.models.calibration.ranks import ALONE, Ranks
from anyquant_plugins.models.calibration.runner import Runner
from anyquant_plugins.models.policy.settings import Settings


def calibrate(
    runner: Runner, schemes: Mapping[str, Scheme], settings: Settings, notices: list[str]
) -> Iterator[Calibrated | Rescaled]:
    """Quantize and yield each layer of ``schemes``, leaving dequantized weights in the model."""
    turns = [Turn(schemes, settings, notices, Memory())]
    return (result for _, result in calibrate_in_turns(runner, turns, None))


def calibrate_in_turns(
    runner: Runner,
    turns: Sequence[Turn],
    progress: Callable[[str, int, int], None] | None,
    ranks: Ranks = ALONE,
) -> Iterator[tuple[int, Calibrated | Rescaled]]:
    """Yield each result with its turn's number. The turns have the same layers and methods."""
    names, drivers = turns[0].schemes.keys(), list[Driver]()
    assert all(turn.schemes.keys() == names for turn in turns)
    if len(turns) > 1:
        runner.take_turns(len(turns))
    if ranks.count > 1:
        runner.keep_share(ranks.rank, ranks.count)
    for turn in turns:
        drivers.append(Driver(runner, turn, drivers[-1] if drivers else None, ranks))
    waiting, total = [dict.fromkeys(names) for _ in turns], len(turns) * len(names)
    method = drivers[0].method or LayerMethod()
    only_folds = method.equalizes and not method.compensates and not drivers[0].tuners
    for stage in (runner.foldable_stages if only_folds else runner.stages)(names):
        for result in drivers[stage.turn].through(stage):
            if isinstance(result, Calibrated):
                if progress:
                    progress(result.name, total - sum(map(len, waiting)), total)
                del waiting[stage.turn][result.name]
            yield stage.turn, result
    for number, driver in enumerate(drivers):
        yield from zip(repeat(number), driver.without_data(list(waiting[number])))
        if driver.unfolded and method.needs_factors:
            driver.notices.append(
                f"The factors for {some_of(driver.unfolded)} were not applied, as nothing before "
                "those layers can absorb them exactly."
            )
