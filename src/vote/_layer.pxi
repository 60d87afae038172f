# Reduces each query's neighbors to a prediction, and factorizes labels. Compiled as its own extension, by
# reduction.pyx. A sum is exact, or runs over one query's neighbors in order, so results do not depend on chunking.
# depends:

include "vote/numpy_functions.pyx"
include "vote/identity.pyx"
include "vote/factorize.pyx"
include "vote/neighbor_lists.pyx"
include "vote/exact_sums.pyx"
include "vote/tie_sums.pyx"
include "vote/weight_kernels.pyx"
include "vote/aggregate.pyx"
include "vote/prepared_votes.pyx"
include "vote/reachability.pyx"
include "vote/truncate.pyx"
include "vote/softmax_loss.pyx"
include "vote/additive_terms.pyx"
include "vote/backfitting.pyx"
