"""Where nearly every start has an optimum of its own, the policy's survey finds the trend beneath them."""

from torch import Tensor

from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.nlp.batch import COLD
from nnopt.solvers.effort import Effort
from nnopt.solvers.local.descent import descend
from nnopt.solvers.local.starts import is_cheap
from nnopt.solvers.policy.exploration import (
    SURVEY_STEPS,
    can_explore,
    designs_around,
    first_spread,
    survey,
    survey_actions,
)

SURVEY_SHARE = 0.5  # of the budget that is left, at most
FEWEST_DESIGNS = 2000  # with which a survey sees more than noise


def look_past_ripples(search: Search, instances: Tensor, starts: int) -> Steps[None]:
    """Surveys these instances, and descends from designs around where that ends."""
    space = search.space
    designs = min(SURVEY_SHARE * search.remaining, SURVEY_STEPS * survey_actions(len(space.free)))
    if not (len(instances) and is_cheap(search) and can_explore(search) and designs >= FEWEST_DESIGNS):
        return
    with search.only(instances) as part:
        effort = Effort(part, SURVEY_STEPS, SURVEY_STEPS, SURVEY_SHARE)
        spread = yield from survey(part, first_spread(part, shaped=True), effort, designs)
        x = designs_around(part, spread, starts)
        yield from descend(part, x, part.everyone(starts), COLD / 10, rivals=False)
