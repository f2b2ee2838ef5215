"""What the interior-point method keeps for each program, and what it works in."""

from nnopt.native.lanes import Lanes, Vector
from nnopt.native.records import Block, Layout

# A lane's status. It is LANDING while its last step is on trial.
EMPTY, FRESH, RUNNING, LANDING, CONVERGED, STOPPED = 0.0, 1.0, 2.0, 3.0, 4.0, 5.0


class Descent(Block):
    """Between iterations. The vectors by row have the limits first, and then the bounds."""

    calls: Lanes  # evaluations that it may still make
    status: Lanes
    best_objective: Lanes
    best_violation: Lanes
    objective: Lanes  # at x
    violation: Lanes
    first_violation: Lanes  # the unit of t in an elastic program
    ticks: Lanes
    length: Lanes  # the share of the step that is on trial
    penalty: Lanes  # the merit function's term for the misfits at x
    slope: Lanes  # of the merit function along the step
    allowance: Lanes  # by which the merit may rise
    shift: Lanes  # δ
    curvature: Lanes  # that the step assumed, from which the next one is damped if this one has to be shortened
    damping: Lanes  # the part of δ that is there because steps had to be shortened
    mark: Lanes  # t in an elastic program, when it last fell by much
    idle: Lanes  # iterations in a row with next to no progress towards feasibility
    demand: Lanes  # the share of the usual error that is asked for
    error: Lanes  # the estimated distance to the optimum, in multiples of what is asked for

    x: Vector
    best: Vector  # the best point that it has evaluated
    multipliers: Vector  # of the limits, after a whole step
    trial: Vector  # the point to evaluate next
    weights: Vector  # for the Hessian there
    inputs: Vector  # the tape's others
    fed: Vector  # the evaluation, if there is no tape
    step: Vector
    slack: Vector
    slack_step: Vector
    dual: Vector
    dual_step: Vector
    targets: Vector  # μ for each row
    penalties: Vector  # ν for each limit
    units: Vector  # of each limit in an elastic program
    binding: Vector  # whether the corrector takes each row to bind

    @staticmethod
    def layout_for(size: int, limits: int, rows: int, functions: int, inputs: int, fed: int) -> Layout:
        return Layout(
            Descent,
            **dict.fromkeys(["x", "best", "trial", "step"], size),
            **dict.fromkeys(["multipliers", "penalties", "units"], limits),
            **dict.fromkeys(["slack", "slack_step", "dual", "dual_step", "targets", "binding"], rows),
            weights=functions,
            inputs=inputs,
            fed=fed,
        )


class Point(Block):
    """Within an iteration: the trial point, and the step from it."""

    objective: Lanes
    violation: Lanes  # NaN where the point is undefined
    unsound: Lanes  # NaN if a derivative was not finite, else 0
    # Of the step.
    shift: Lanes
    damping: Lanes
    curvature: Lanes
    length: Lanes
    dual_length: Lanes
    progress: Lanes  # the share of the infeasibility that it should remove
    slope: Lanes  # of the barrier objective along the whole of it
    accuracy: Lanes
    error: Lanes
    # Of an active-set step.
    seen: Lanes  # 1 where the point has been evaluated for a step
    spare: Lanes  # the gain that is too small to matter, where it is feasible and stationary; else negative
    stiffness: Lanes  # the objective's, over a long step

    work: Vector  # the tape's
    metric: Vector  # the size of a long step in each variable
    gradient: Vector
    force: Vector  # ∇f + Jᵀy, without the bounds
    jacobian: Vector
    residuals: Vector
    norms: Vector  # how much each limit changes over a long step
    sizes: Vector  # that the tolerance is a share of
    terms: Vector  # Σ |x ∂g/∂x|
    misfits: Vector  # g + s
    slack: Vector
    dual: Vector
    inverse_slack: Vector
    inverse_dual: Vector
    targets: Vector
    closing: Vector  # the share of each slack that the step takes
    dual_step: Vector
    binding: Vector
    pressure: Vector  # each row's multiplier after an active-set step, or less its slack; both without units
    room: Vector  # that each variable has downhill
    diagonal: Vector  # of the Newton matrix, besides H and the shift
    solution: Vector  # a right side, and then Δx and the limits' Δy
    check: Vector  # another

    @staticmethod
    def layout_for(size: int, limits: int, rows: int, entries: int, slots: int) -> Layout:
        by_row = ["slack", "dual", "inverse_slack", "inverse_dual", "targets", "closing", "dual_step"]
        by_row += ["binding", "pressure"]
        return Layout(
            Point,
            **dict.fromkeys(["metric", "gradient", "force", "room"], size),
            **dict.fromkeys(["residuals", "norms", "sizes", "terms", "misfits"], limits),
            **dict.fromkeys(by_row, rows),
            **dict.fromkeys(["diagonal", "solution", "check"], size + limits),
            jacobian=entries,
            work=slots,
        )
