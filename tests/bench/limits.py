"""The rate limiter against each kind of server, in virtual time: the same figures on any machine."""

from itertools import product, starmap

from tests.support.virtual_limits import KINDS, measure


def limiter(options):
    """Use, refusals and recovery with no limit given, against each kind of rate limit. It runs in virtual time."""
    print(f"\n{'Worst of the cases':44}{'cases':>6}{'used':>8}{'refused':>9}{'recovery':>10}")
    for kind, cases in KINDS.items():
        figures = list(starmap(measure, product(cases, (1, 3), range(options.runs))))
        used, refused, recovery = zip(*figures, strict=True)
        print(f"{kind:44}{len(figures):6}{min(used):8.0%}{max(refused):9.1%}{max(recovery):8.1f} s", flush=True)
