import argparse
from pathlib import Path

from tests.bench import alone, chart, features, jobs, limits, report, scale, servers, side_by_side

USUAL = [side_by_side.trivial, side_by_side.one_process, side_by_side.model, side_by_side.single, alone.startup]
OTHERS = [side_by_side.templated, side_by_side.network, alone.corners, jobs.recipes, jobs.reuse, alone.shapes]
OTHERS += [side_by_side.fast_model, side_by_side.judged, side_by_side.submits, side_by_side.large, side_by_side.stock]
OTHERS += [features.features, alone.rates, limits.limiter, scale.scale, report.report, servers.servers]
BENCHMARKS = {benchmark.__name__: benchmark for benchmark in USUAL + OTHERS}
CHARTED = {"trivial": "Trivial stages a second", "model": "Model calls of 0.5 s a second, 1,000 in flight"}

parser = argparse.ArgumentParser(
    "make bench ARGS=",
    formatter_class=argparse.RawDescriptionHelpFormatter,
    epilog="\n".join(f"{name:13}{benchmark.__doc__}" for name, benchmark in BENCHMARKS.items()),
)
parser.add_argument("names", nargs="*", help="which of those below to run; by default the first five")
parser.add_argument("--runs", type=int, default=3, help="each figure is the median of this many")
parser.add_argument("--prompts", type=int, default=2000, help="for the runs side by side")
parser.add_argument("--rows", type=int, default=1_000_000, help="for scale and report")
parser.add_argument("--length", type=int, default=1000, help="of a prompt, for scale and report")
parser.add_argument("--pipeline", default="trivial", help="for scale: a name in tests/bench/pipelines.py")
parser.add_argument("--only", nargs="*", help="just these contenders or corners")
parser.add_argument("--chart", type=Path, help="draw the rates of trivial and model in this SVG file")
options = parser.parse_args()
if unknown := set(options.names) - BENCHMARKS.keys():
    parser.error(f"no benchmark is named {min(unknown)}")
figures = {name: BENCHMARKS[name](options) for name in options.names or [each.__name__ for each in USUAL]}
if options.chart:
    chart.draw(options.chart, {title: figures[name] for name, title in CHARTED.items() if name in figures})
