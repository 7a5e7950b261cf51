"""Interleaved timing, so that a noisy machine slows every contender alike."""

import os
import platform
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

# Otherwise the first calls of a scheme would time the reference.
os.environ.setdefault("ANYQUANT_COMPILE_AFTER", "0")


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


def run_process(command):
    """Seconds and peak megabytes of one process. Linux counts this one's peak in, so stay small."""
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            raise SystemExit(log.read())
    return seconds, usage.ru_maxrss * 1024 / 1e6
