"""The rate limiter against each kind of server, in virtual time: the same figures on any machine."""

from itertools import product, starmap

from tests.support.virtual_limits import (
    KINDS,
    Bucket,
    FixedWindow,
    InFlight,
    SlidingWindow,
    Unlimited,
    measure,
    with_a_new_limit,
    with_a_rival,
    with_random_refusals,
    with_slow_refusals,
)

CHANGING = ((Bucket, 1), (Bucket, 60), (FixedWindow, 10), (FixedWindow, 60), (SlidingWindow, 60), (InFlight, 1))


def limiter(options):
    """Use, refusals and recovery with no limit given, against each kind of rate limit. It runs in virtual time."""
    print(f"\n{'Worst of the cases':44}{'cases':>6}{'used':>8}{'refused':>9}{'recovery':>10}")
    for kind, cases in KINDS.items():
        figures = list(starmap(measure, product(cases, (1, 3), range(options.runs))))
        used, refused, recovery = zip(*figures, strict=True)
        print(f"{kind:44}{len(figures):6}{min(used):8.0%}{max(refused):9.1%}{max(recovery):8.1f} s", flush=True)
    for title, figures in _harder_cases(range(options.runs)):
        used, refused, *_ = zip(*figures, strict=True)
        print(f"{title:44}{len(figures):6}{min(used):8.0%}{max(refused):9.1%}", flush=True)


def _harder_cases(runs):
    for share in (0.03, 0.1, 0.3):
        loads = [(Unlimited(), 2, 8), (Unlimited(), 5, 50), (Unlimited(), 0.5, 30)]
        figures = [
            with_random_refusals(share, *load, run) for run in runs for load in [*loads, (Bucket(10, 1), 1, 100)]
        ]
        yield f"{share:.0%} refused at random", figures
    middling = list(product([cases[2] for cases in KINDS.values()], runs))
    yield "429s that take 1.5 s", list(starmap(with_slow_refusals, middling))
    yield "Two batches that learn apart", list(starmap(with_a_rival, middling))
    for before, after in ((30, 8), (8, 30)):
        changes = product(CHANGING, runs)
        figures = [with_a_new_limit(kind(before, size), kind(after, size), run) for (kind, size), run in changes]
        yield f"A limit that goes from {before} to {after} a second", figures
