import numpy as np
import pytest
from scipy import stats

from fastdg.tuning import rules


def trial(scores, complexity=1, noise=0.0, status="complete"):
    folds = [
        {"score": score, "resamples": [score - noise, score, score + noise], "domains": {str(i): {"accuracy": score}}}
        for i, score in enumerate(scores)
    ]
    return {"status": status, "complexity": complexity, "folds": folds}


def test_the_simpler_trial_wins_unless_the_other_is_clearly_better():
    simple = trial([0.60, 0.70, 0.80], complexity=0)
    lucky, better = trial([0.70, 0.65, 0.78], complexity=3), trial([0.63, 0.72, 0.83], complexity=3)
    assert rules.leader([simple, lucky], "accuracy") is lucky
    assert rules.simplest_as_good([simple, lucky], "accuracy") is simple
    assert rules.simplest_as_good([simple, better], "accuracy") is better
    noisy = trial([0.63, 0.72, 0.83], complexity=3, noise=0.05)
    assert rules.simplest_as_good([simple, noisy], "accuracy") is simple


def test_an_error_is_better_when_lower_and_a_stopped_trial_never_leads():
    low, high, stopped = trial([1.0, 2.0]), trial([3.0, 4.0]), trial([0.1], status="stopped early")
    assert rules.leader([high, stopped, low], "rmse") is low
    assert rules.score(low, "worst_domain_rmse") == 2.0


def test_a_margin_is_students_paired_interval():
    ours, theirs = [0.63, 0.75, 0.81], [0.60, 0.70, 0.80]
    found = rules.margin(trial(ours), trial(theirs), "accuracy")
    assert (found["low"], found["high"]) == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval())


def test_the_expectation_covers_a_new_domain_four_times_in_five():
    draws = np.random.default_rng(0).normal(0.5, 0.05, (1000, 4))
    spans = [rules.expectation(trial(row[:3].tolist()), "accuracy", rules.HELD_OUT) for row in draws]
    covered = [span["low"] < row[3] < span["high"] for span, row in zip(spans, draws, strict=True)]
    assert np.mean(covered) == pytest.approx(0.8, abs=0.04)


def test_domains_that_agree_exactly_leave_the_samples_uncertainty():
    span = rules.expectation(trial([0.7, 0.7, 0.7], noise=0.02), "accuracy", rules.HELD_OUT)
    assert (span["low"], span["high"]) == pytest.approx(stats.norm.interval(0.8, 0.7, 0.02 * 4**0.5))
