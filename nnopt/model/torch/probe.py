"""A torch function's first calls."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.model.budget import Budget
from nnopt.model.interface import Facts
from nnopt.model.probing import Probe, Survey, calibrated
from nnopt.model.torch.caller import Caller
from nnopt.model.torch.compiling import Known, compile_copy, had_copy, recall
from nnopt.model.torch.diagnosis import check_gradients, check_linear, check_rows, inspect_derivatives
from nnopt.model.torch.model import TorchModel
from nnopt.problem.batches import median, take

SAMPLES = 16
RECHECKED = 3  # designs that are evaluated again, in other company and a step to each side
CHECKS_COST = 3 * RECHECKED + 4  # the most calls that those checks take from one instance


class _Call(NamedTuple):
    """The probe's first call, as autograd has followed it."""

    parameters: Tensor  # which require a gradient if a limit is declared linear
    values: Tensor
    real: Tensor  # the designs' rows by which terms are derivatives
    leaf: Tensor  # those of them that are not fixed, by which any others are
    strain: Tensor | None


def probe_torch(caller: Caller, survey: Survey) -> Probe:
    """One call, recorded and followed by autograd, shows nearly everything. Two checks need a few calls more."""
    budget = Budget(survey.allowance, len(survey.seeds), caller.device)
    x, owner = survey.designs(caller.space, SAMPLES, budget.remaining)
    parameters = take(survey.parameters, owner)
    budget.charge(owner, torch.ones_like(owner))
    with torch.enable_grad():
        # A model that had a copy needs no autograd, unless it has changed so much that it has none now.
        followed = not had_copy(caller) or budget.remaining < 2 * len(owner)
        call, facts, known = _first_call(caller, x, parameters, survey.searching, followed)
        if not followed and not known.copy:
            budget.charge(owner, torch.ones_like(owner))
            call, facts, known = _first_call(caller, x, parameters, survey.searching, followed=True)
        model, values, terms = TorchModel(caller, facts, known), call.values.detach(), None
        differentiable = len(caller.space.free) > 0 and facts.derivatives > 0
        if differentiable and caller.problem.linear and not (known.copy and known.slopes is not None):
            known.note_slopes(_linear_slopes(model, call))
        if facts.derivatives and not model.copies_terms and facts.limits.may_be_zero(survey.parameters):
            terms = model.followed_terms(call.values, x, call.real, call.strain)

        # A copy takes one row at a time. So where it agrees with the model, rows do not mix.
        checked, may_cut = known.copy is not None, facts.may_cut and differentiable
        if known.copy and survey.extremes is not None:  # it may have been made where all had the same parameters
            agreed = known.copy.agrees(caller.elements(x, parameters), values.numpy(), facts.limits.typical.numpy())
            checked = bool(agreed.all())
        if not checked and budget.remaining >= CHECKS_COST and len(owner) > (RECHECKED if survey.searching else 1):
            at = torch.arange(len(owner), device=x.device).flip(0)[:RECHECKED]
            charged = torch.cat([owner[at], owner[at[:2]], owner[at[:2]]])
            budget.charge(charged, torch.ones_like(charged))
            check_rows(model, x, parameters, values, at, survey.extremes)
            if may_cut and survey.searching:
                budget.charge(owner[at], torch.full_like(at, 2))
                check_gradients(model, x, parameters, facts.limits.judge(call.values).functions, call.leaf, at)
                may_cut = False
    model = TorchModel(caller, replace(facts, slopes=known.slopes, may_cut=may_cut), known)
    return Probe(model, budget.evaluations, x, owner, values, terms)


def _first_call(
    caller: Caller, x: Tensor, parameters: Tensor, searching: bool, followed: bool
) -> tuple[_Call, Facts, Known]:
    space, free = caller.space, caller.space.free
    if not followed or len(free) == space.size:
        designs = real = leaf = x.clone().requires_grad_(followed)
    else:
        real = x[space.real].requires_grad_()
        leaf = real if len(free) == len(real) else real[torch.searchsorted(space.real, free)]
        designs = x.index_copy(0, space.real, real) if len(real) else x
        designs = designs if leaf is real else designs.index_copy(0, free, leaf)
    followed_parameters, strain = parameters.clone().requires_grad_(bool(caller.problem.linear)), caller.strain(x)
    inputs = caller.inputs(designs, followed_parameters, strain)
    with caller.recorder(inputs) as recorder:
        outputs = caller(inputs, None)
    known = recall(caller, recorder, outputs)
    values = known.limits.stack(inputs | outputs)
    limits = calibrated(known.limits, values.detach())
    compile_copy(known, caller, x, parameters, values.detach(), limits.typical, posing=searching)

    facts = Facts(limits, 2, 1 + recorder.elements // x.shape[1], guarded=recorder.needed)
    if known.copy:
        facts = replace(facts, smooth=known.copy.smooth)
    elif any(output.is_inference() for output in outputs.values()):
        facts = replace(facts, derivatives=0)
    elif len(free) and followed:
        derivatives, separable = inspect_derivatives(limits.judge(values).functions, leaf)
        facts = replace(facts, derivatives=derivatives, separable=separable, may_cut=recorder.may_cut)
    return _Call(followed_parameters, values, real, leaf, strain), facts, known


def _linear_slopes(model: TorchModel, call: _Call) -> Tensor | None:
    """The Jacobian of the limits that are declared linear, once they are seen to be."""
    limits = model.facts.limits
    for name in model.problem.linear:
        check_linear(name, call.values[limits.rows[name].start : limits.rows[name].stop], call.leaf, call.parameters)
    if limits.nonlinear == limits.count:
        return None
    slopes = model.jacobian(limits.judge(call.values).residuals[limits.nonlinear :], call.leaf)
    # The median passes over designs at which the model is undefined.
    return median(slopes.where(slopes.isfinite(), math.nan), 2).nan_to_num(nan=0.0)
