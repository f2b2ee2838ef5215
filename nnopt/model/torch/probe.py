"""A torch function's first calls."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from nnopt.model.budget import Budget
from nnopt.model.interface import Facts
from nnopt.model.probing import Probe, Survey, calibrated
from nnopt.model.torch.caller import Caller
from nnopt.model.torch.compiling import compile_copy, recall
from nnopt.model.torch.diagnosis import check_gradients, check_linear, check_rows, inspect_derivatives
from nnopt.model.torch.model import TorchModel
from nnopt.problem.batches import median, take

SAMPLES = 16
RECHECKED = 3  # designs that are evaluated again, in other company and a step to each side
CHECKS_COST = 3 * RECHECKED + 4  # the most calls that those checks take from one instance


def probe_torch(caller: Caller, survey: Survey) -> Probe:
    """One call, followed by autograd and recorded, shows nearly everything. Two checks need a few calls more."""
    problem, space, free = caller.problem, caller.space, caller.space.free
    budget = Budget(survey.allowance, len(survey.seeds), caller.device)
    x, owner = survey.designs(space, SAMPLES, budget.remaining)
    parameters = take(survey.parameters, owner)
    budget.charge(owner, torch.ones_like(owner))
    with torch.enable_grad():
        # Terms are derivatives by all the real variables. Any others are by the `leaf`, those that are not fixed.
        real = x[space.real].requires_grad_()
        leaf = real if len(free) == len(real) else real[torch.searchsorted(space.real, free)]
        followed = x.index_copy(0, space.real, real) if len(real) else x
        followed = followed if leaf is real else followed.index_copy(0, free, leaf)
        followed_parameters, strain = parameters.clone().requires_grad_(bool(problem.linear)), caller.strain(x)
        inputs = caller.inputs(followed, followed_parameters, strain)
        with caller.recorder(inputs) as recorder:
            outputs = caller(inputs, None)
        known = recall(caller, recorder, outputs)
        values = known.limits.stack(inputs | outputs)
        limits = calibrated(known.limits, values.detach())
        compile_copy(known, caller, x, parameters, values.detach(), limits.typical)
        functions = None if known.copy and not problem.linear else limits.judge(values).functions

        derivatives, separable = 2, False
        if functions is not None and not known.copy:
            if any(output.is_inference() for output in outputs.values()):
                derivatives = 0
            elif len(free):
                derivatives, separable = inspect_derivatives(functions, leaf)
        facts = Facts(limits, derivatives, 1 + recorder.elements // len(owner), separable, guarded=recorder.needed)
        model, differentiable = TorchModel(caller, facts, known), len(free) > 0 and derivatives > 0
        if (
            functions is not None
            and differentiable
            and problem.linear
            and not (known.copy and known.slopes is not None)
        ):
            known.note_slopes(_linear_slopes(model, values, functions, leaf, followed_parameters))
        terms = None
        if derivatives and limits.may_be_zero(survey.parameters):
            sparse = model.sparse_slopes()
            terms = (
                model.copied_terms(sparse, values.detach(), x, parameters)
                if sparse
                else model.terms(values, x, real, strain)
            )

        values, may_cut = values.detach(), recorder.may_cut and differentiable and not known.copy
        # A copy takes one row at a time, so it has shown that rows do not mix, unless their parameters were all alike.
        checked = known.copy is not None and len(survey.seeds) == 1 and survey.extremes is None
        if not checked and budget.remaining >= CHECKS_COST and len(owner) > (RECHECKED if survey.searching else 1):
            at = torch.arange(len(owner), device=x.device).flip(0)[:RECHECKED]
            charged = torch.cat([owner[at], owner[at[:2]], owner[at[:2]]])
            budget.charge(charged, torch.ones_like(charged))
            check_rows(model, x, parameters, values, at, survey.extremes)
            if functions is not None and may_cut and survey.searching:
                budget.charge(owner[at], torch.full_like(at, 2))
                check_gradients(model, x, parameters, functions, leaf, at)
                may_cut = False
    smooth = known.copy is not None and known.copy.smooth
    model = TorchModel(caller, replace(facts, slopes=known.slopes, may_cut=may_cut, smooth=smooth), known)
    return Probe(model, budget.evaluations, x, owner, values, terms)


def _linear_slopes(
    model: TorchModel, values: Tensor, functions: Tensor, leaf: Tensor, parameters: Tensor
) -> Tensor | None:
    """The Jacobian of the limits that are declared linear, once they are seen to be."""
    limits = model.facts.limits
    for name in model.problem.linear:
        check_linear(name, values[limits.rows[name].start : limits.rows[name].stop], leaf, parameters)
    if limits.nonlinear == limits.count:
        return None
    slopes = model.jacobian(functions[1 + limits.nonlinear :], leaf)
    # The median passes over designs at which the model is undefined.
    return median(slopes.where(slopes.isfinite(), math.nan), 2).nan_to_num(nan=0.0)
