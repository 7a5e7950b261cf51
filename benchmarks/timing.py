"""Interleaved timing, so that a noisy machine slows every contender alike."""

import platform
import statistics
import time
from pathlib import Path


def medians(contenders, runs, pause=0.02):
    """Milliseconds by name, after one warm-up call each."""
    times = {name: [] for name in contenders}
    for _ in range(runs + 1):
        for name, call in contenders.items():
            time.sleep(pause)  # let the previous contender's threads stop spinning
            start = time.perf_counter()
            call()
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor())
