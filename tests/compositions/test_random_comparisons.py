"""Random variants, against a plain run of each."""

import copy

import pytest

from lazybridge_worker import Agent, compare
from tests.compositions.test_random_edits import Experiment, Provider
from tests.support.random_flows import RandomFlow


@pytest.mark.parametrize("seed", range(3))
def test_each_variant_answers_and_costs_as_it_would_alone_and_its_own_batch_then_pays_nothing(seed):
    rows, (shared, other) = ["a", "a", "b"], (RandomFlow(2 * seed + each, lists=True) for each in range(2))
    variants = {"alone": shared.agent, "then": Agent.chain(shared.agent, other.agent), "other": other.agent}
    compared = list(compare(variants, rows).rows())
    for index, variant in enumerate(variants.values()):
        for row, plain in zip(compared, variant.run_many(rows), strict=True):
            found = row.variants[index]
            assert (found.has_answer, found.outcome.text) == (plain.ok, plain.text())
            assert found.cost_usd == pytest.approx(plain.metadata.cost_usd)
        assert variant.batch(rows).wait().cost_usd == 0


@pytest.mark.parametrize("seed", range(2))
def test_after_any_edit_of_a_variant_nothing_is_stale_or_paid_twice_and_no_row_shares_a_reply(seed, key, monkeypatch):
    for number in range(20):
        monkeypatch.setenv(f"PLACE_{number}", "")
    old, new, provider, most_needed = Experiment(seed, key), Experiment(seed, key), Provider(), Provider().sent
    for _ in range(6):
        plains = Provider(), Provider()
        alone = [each.flow(plain) for each, plain in zip((old, new), plains, strict=True)]
        expected = [[result.text() for result in flow.run_many(new.rows)] for flow in alone]
        most_needed |= plains[0].sent | plains[1].sent
        rows = list(compare({"old": old.flow(provider), "new": new.flow(provider)}, new.rows, name=new.batch).rows())

        assert provider.sent == most_needed
        for index, experiment in enumerate((old, new)):
            found = [row.variants[index] for row in rows]
            assert [each.outcome.text for each in found] == expected[index]
            texts = (each.steps[spec["name"]].text for each in found for spec in experiment.specs)
            replies = [word for text in texts for word in text.split() if "#" in word]
            assert len(replies) == len(set(replies))
        if new.random.random() < 0.3:  # the change is adopted
            old.specs = copy.deepcopy(new.specs)
        new.edit()
