"""The oracle of a vote with ties: the same vote on complete lists of neighbors."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from knn_fast import KNeighborsRegressor
from knn_fast._search import RaggedResult


def select_voters(distances, k, is_allowed):
    """Return every allowed row up to each query's k-th distance, as a complete search result."""
    distances = np.where(is_allowed, distances, np.inf)
    order = distances.argsort(axis=1, kind="stable")
    distances = np.take_along_axis(distances, order, axis=1)
    is_voter = (distances <= distances[:, k - 1 : k]) & (distances < np.inf)
    return RaggedResult(distances[is_voter], order[is_voter], np.r_[0, is_voter.sum(axis=1).cumsum()])


def assert_matches_full_lists(model, Q, voters, **options):
    """Compare with the vote on `voters`: bit for bit if it sums their ties, and up to rounding if it does not."""
    vote = model._make_predictor(model._get_state()).vote
    vote.needs_squares = True
    for vote.sums_ties, assert_equal in [(True, assert_array_equal), (False, assert_allclose)]:
        if isinstance(model, KNeighborsRegressor):
            assert_equal(model.predict(Q, return_std=True, **options), vote.predict(voters, return_std=True))
        else:
            assert_equal(np.hstack(model.predict_proba(Q, **options)), vote.compute_proba(voters))
            assert_array_equal(model.predict(Q, **options), vote.predict(voters))
