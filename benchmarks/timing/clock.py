"""Latency measurement and Markdown table output."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle

MEASUREMENT_SECONDS = 1.0
MIN_RUN_COUNT = 5
WARMUP_RUN_COUNT = 2


def measure_latencies_ms[Input](
    function: Callable[[Input], object], inputs: Iterable[Input], min_seconds: float
) -> list[float]:
    """Time `function` for at least `min_seconds`.

    `function` must synchronise its device before it returns.
    `inputs` are cycled, so that no input stays in a CPU cache.
    """
    input_cycle = cycle(inputs)
    latencies_ms = []
    for _ in range(WARMUP_RUN_COUNT):
        function(next(input_cycle))
    deadline = time.perf_counter() + min_seconds
    while time.perf_counter() < deadline or len(latencies_ms) < MIN_RUN_COUNT:
        next_input = next(input_cycle)
        start_time = time.perf_counter()
        function(next_input)
        latencies_ms.append(1000 * (time.perf_counter() - start_time))
    return latencies_ms


def measure_median_ms[Input](function: Callable[[Input], object], inputs: Iterable[Input]) -> float:
    return statistics.median(measure_latencies_ms(function, inputs, MEASUREMENT_SECONDS))


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return (
            f"{value:.2f}"
            if abs(value) < 10
            else f"{value:.1f}"
            if value < 100
            else f"{value:,.0f}"
        )
    return (
        "not measured" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
    )


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|" + "---|" * len(columns))
    for row in rows:
        print(f"| {' | '.join(map(_format_cell, row))} |", flush=True)
