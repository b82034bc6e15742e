#!/usr/bin/env python3
"""Run `joiner plan` on each scenario of a folder, and print cost, bound, times and peak memory.

crates/dev/bench/scripts/plan.py [FOLDER] [--catalog FILE] [--runs N]
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent
CHECKOUT = SCRIPTS.parents[3]
COLUMNS = ["Scenario", "Pods", "Unplaced", "Nodes", "USD/h", "Bound", "Ratio", "Solve, ms", "Process, s", "Peak MiB"]


@dataclass
class Run:
    output: str
    solve_ms: float
    seconds: float
    peak_mib: float


def build() -> Path:
    command = ["cargo", "build", "--release", "--locked", "--no-default-features", "-p", "joiner"]
    subprocess.run(command, cwd=CHECKOUT, check=True)
    return Path(os.environ.get("CARGO_TARGET_DIR", CHECKOUT / "target")) / "release" / "joiner"


def run(command: list[str]) -> Run:
    start = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - start
    timings = dict(re.findall(r"^(solve|peak memory): ([0-9.]+)", result.stderr, re.MULTILINE))
    if result.returncode > 1 or "failed verification" in result.stderr or len(timings) < 2:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    return Run(result.stdout, float(timings["solve"]), seconds, float(timings["peak memory"]))


def row(scenario: Path, command: list[str], count: int) -> list[str]:
    """Times are the fastest of the runs, and memory the highest."""
    runs = [run([*command, "-f", str(scenario)]) for _ in range(count)]
    plan = json.loads(runs[0].output)
    cost, bound, unplaced = plan["hourlyCost"], plan["lowerBound"], len(plan["unschedulable"])
    pods = unplaced + sum(len(node["pods"]) for node in plan["nodes"] + plan["existingNodes"])
    return [
        scenario.stem,
        f"{pods:,}",
        f"{unplaced:,}",
        f"{len(plan['nodes']):,}",
        f"{cost:,.2f}",
        f"{bound:,.2f}",
        f"{cost / bound:.3f}" if bound else "",
        f"{min(each.solve_ms for each in runs):.1f}",
        f"{min(each.seconds for each in runs):.2f}",
        f"{max(each.peak_mib for each in runs):.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Benchmark joiner plan on a folder of scenarios.")
    parser.add_argument("folder", nargs="?", type=Path, help="without it, generate.py's scenarios are used")
    parser.add_argument("--catalog", help="passed to joiner plan")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--joiner", type=Path, help="the program to measure; without it, a release build is made")
    arguments = parser.parse_args()
    command = [str(arguments.joiner or build()), "plan", "--timings", "-o", "json"]
    command += ["--catalog", arguments.catalog] if arguments.catalog else []
    with tempfile.TemporaryDirectory() as scratch:
        if not arguments.folder:
            subprocess.run([sys.executable, SCRIPTS / "generate.py", scratch, "--growth"], check=True)
        folder = arguments.folder or Path(scratch)
        scenarios = sorted(path for path in folder.glob("*") if path.suffix in (".yaml", ".yml", ".json"))
        if not scenarios:
            parser.error(f"{folder} holds no .yaml, .yml or .json file")
        print(f"| {' | '.join(COLUMNS)} |\n|---{'|--:' * (len(COLUMNS) - 1)}|")
        for scenario in scenarios:
            print(f"| {' | '.join(row(scenario, command, arguments.runs))} |", flush=True)


if __name__ == "__main__":
    main()
