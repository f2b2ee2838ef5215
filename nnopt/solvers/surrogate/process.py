"""Gaussian processes for K outputs at the same n points (Rasmussen and Williams, 2006).

Each output is a constant, a polynomial of second degree, a Matérn-5/2 process with a length per coordinate, and noise:

    k(z, z′) = c + v₁ z·z′ + v₂ e(z)·e(z′) + v₃ z²·z′² + v₄ (z·z′)² + v₅ matérn(|z − z′| / ℓ) + δ (v₆ + v₇ y² + v₈ |z|⁶)

e(z) is the variable itself where z is its logarithm. Of the noise, v₆ stands for rounding and jitter. The other two
discount points whose values or places are far from the origin's, so that one fit serves from the whole box down to the
last digits. The settings θ = log (v, ℓ) maximize the marginal likelihood under a weak prior, by the average-information
Newton method (Gilmour, Thompson and Cullis, 1995). From the last fit's θ that takes one or two steps, each of one
factorization, which matters because a search fits anew after every call.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

SMOOTH, NOISES = 4, 3  # polynomial terms, which the Matérn term follows; and the kinds of noise after that
VARIANCES = SMOOTH + 1 + NOISES
CONSTANT, JITTER, UNKNOWN = 30.0, 1e-13, 1e20
# The prior on θ: means and deviations of the log variances, and of the log lengths together and apart.
MEANS = (-1.0, -2.0, -3.0, -4.0, -1.0, -9.0, -9.0, -12.0)
DEVIATIONS = (4.0, 4.0, 5.0, 5.0, 4.0, 7.0, 6.0, 6.0)
LENGTH, TOGETHER, APART = 1.0, 1.0, 0.6
LONGEST_STEP, LEAST_VARIANCE = 1.5, -32.0
AT_ONCE = 2**19  # elements of the matrices that are worked on together


def first_settings(outputs: int, size: int) -> Tensor:
    """(K, VARIANCES + F)."""
    return torch.tensor([*MEANS, *[LENGTH] * size], dtype=torch.float64, device="cpu").repeat(outputs, 1)


def _straightened(z: Tensor, rates: Tensor) -> Tensor:
    return torch.where(rates > 0, (rates * z).clamp(max=50).expm1() / rates, z)


def _polynomials(a: Tensor, b: Tensor, rates: Tensor) -> Tensor:
    """(SMOOTH, m, n)."""
    products = a @ b.T
    straight = _straightened(a, rates) @ _straightened(b, rates).T
    return torch.stack([products, straight, a.square() @ b.square().T, products.square()])


def _distances(a: Tensor, b: Tensor, settings: Tensor) -> Tensor:
    """(K, m, n): √5 times those in each output's lengths."""
    inverse = math.sqrt(5) * (-settings[:, None, VARIANCES:]).exp()
    a, b = a * inverse, b * inverse
    squares = a.square().sum(2)[:, :, None] + b.square().sum(2)[:, None]
    return torch.baddbmm(squares, a, b.mT, alpha=-2).clamp_(min=0).sqrt_()


def _matern(r: Tensor, fading: Tensor) -> Tensor:
    return (r / 3 + 1).mul_(r).add_(1).mul_(fading)


class Process(NamedTuple):
    z: Tensor  # (n, F)
    rates: Tensor  # (F,): e(z) = (exp(rate · z) − 1) / rate, or z where the rate is 0
    settings: Tensor  # (K, VARIANCES + F)
    factor: Tensor  # (K, n, n), Cholesky's
    weights: Tensor  # (K, n)
    evidence: Tensor  # (K,), the log marginal likelihood
    smoothed: Tensor  # (K, n): the values, less their noise

    def only(self, outputs: Tensor) -> Process:
        return Process(self.z, self.rates, *(part[outputs] for part in self[2:]))

    @property
    def noise(self) -> Tensor:
        """(K,): its deviation at the origin."""
        return (self.settings[:, SMOOTH + 1] / 2).exp()

    def _kernel(self, a: Tensor, b: Tensor) -> Tensor:
        variances, r = self.settings[:, :VARIANCES].exp(), _distances(a, b, self.settings)
        smooth = (variances[:, :SMOOTH] @ _polynomials(a, b, self.rates).flatten(1)).view_as(r)
        return torch.addcmul(smooth, _matern(r, (-r).exp()), variances[:, SMOOTH, None, None]) + CONSTANT

    def mean(self, at: Tensor) -> Tensor:
        """(K, m), at points (m, F)."""
        return (self._kernel(at, self.z) @ self.weights[..., None])[..., 0]

    def moments(self, at: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the deviation, each (K, m)."""
        cross, variances = self._kernel(at, self.z), self.settings[:, :VARIANCES].exp()
        squares, straight = at.square().sum(1), _straightened(at, self.rates).square().sum(1)
        own = torch.stack([squares, straight, at.pow(4).sum(1), squares.square(), torch.ones_like(squares)])
        prior = variances[:, : SMOOTH + 1] @ own + CONSTANT
        explained = torch.linalg.solve_triangular(self.factor, cross.mT, upper=False).square().sum(1)
        return (cross @ self.weights[..., None])[..., 0], (prior - explained).maximum(JITTER * prior).sqrt()

    def covariance(self, at: Tensor) -> Tensor:
        """(K, m, m)."""
        half = torch.linalg.solve_triangular(self.factor, self._kernel(self.z, at), upper=False)
        return torch.baddbmm(self._kernel(at, at), half.mT, half, alpha=-1)


class Mean:
    """A process's mean with its derivatives, at a few points at a time."""

    def __init__(self, process: Process) -> None:
        z, weights, variances = process.z, process.weights, process.settings[:, :VARIANCES].exp()
        self._z, self._rates, self._constant = z, process.rates, CONSTANT * weights.sum(1, keepdim=True)
        self._linear = variances[:, 0, None] * (weights @ z)
        self._straight = variances[:, 1, None] * (weights @ _straightened(z, process.rates))
        quadratic = variances[:, 3, None, None] * (z.T * weights[:, None]) @ z
        self._quadratic = quadratic + (variances[:, 2, None] * (weights @ z.square())).diag_embed()
        self._weights = (variances[:, SMOOTH, None] * weights)[:, None]
        self._inverse_squares = 5 * (-2 * process.settings[:, None, None, VARIANCES:]).exp()

    def __call__(self, at: Tensor, shares: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
        """At (m, F): values (K, m), gradients (K, m, F), and given `shares` (K, m), their sum's Hessians (m, F, F)."""
        apart = at[:, None] - self._z
        scaled = apart * self._inverse_squares
        r = (scaled * apart).sum(3).sqrt()
        fading, bent, rising = self._weights * (-r).exp(), at @ self._quadratic, (self._rates * at).exp()
        values = self._linear @ at.T + self._straight @ _straightened(at, self._rates).T + (bent * at).sum(2)
        values = values + self._constant + _matern(r, fading).sum(2)
        pull = (r + 1) * fading / -3
        gradients = (pull[:, :, None] @ scaled)[:, :, 0] + 2 * bent + self._linear[:, None]
        gradients = gradients + self._straight[:, None] * rising
        if shares is None:
            return values, gradients, None
        hessians = ((scaled * (shares[..., None] * fading / 3)[..., None]).mT @ scaled).sum(0)
        hessians = hessians + 2 * (shares.T @ self._quadratic.flatten(1)).view_as(hessians)
        diagonal = (shares * pull.sum(2)).T @ self._inverse_squares[:, 0, 0]
        return (
            values,
            gradients,
            hessians + (diagonal + (shares.T @ self._straight) * self._rates * rising).diag_embed(),
        )


def fitted(z: Tensor, rates: Tensor, y: Tensor, settings: Tensor, steps: int) -> Process:
    """To values `y` (K, n) of about unit size, NaN where they are unknown; after these `steps` from the `settings`."""
    if len(y) > (count := max(1, AT_ONCE // len(z) ** 2)):
        parts = [fitted(z, rates, *part, steps) for part in zip(y.split(count), settings.split(count))]
        return Process(z, rates, *map(torch.cat, list(zip(*parts))[2:]))
    known, y = y.isfinite(), y.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
    polynomials = _polynomials(z, z, rates)
    noises = torch.stack([torch.ones_like(y), y.square(), z.square().sum(1).pow(3).expand_as(y)], 1) * known[:, None]
    for step in range(steps + 1):
        variances, r = settings[:, :VARIANCES].exp(), _distances(z, z, settings)
        fading = (-r).exp_().mul_(variances[:, SMOOTH, None, None])
        rough = _matern(r, fading)
        matrix = torch.addmm(rough.flatten(1), variances[:, :SMOOTH], polynomials.flatten(1)).view_as(r).add_(CONSTANT)
        diagonal = matrix.diagonal(0, 1, 2)
        noise = (variances[:, None, SMOOTH + 1 :] @ noises)[:, 0] + JITTER * diagonal + UNKNOWN * ~known
        diagonal += noise
        factor = _factorized(matrix)
        weights = torch.cholesky_solve(y[..., None], factor)[..., 0]
        if step < steps:
            slopes = (r + 1).mul_(fading).div_(3)
            settings = _improved(settings, z, polynomials, rough, slopes, noises, factor, weights)
    logs = (factor.diagonal(0, 1, 2).log() * known).sum(1)
    evidence = -0.5 * (y * weights).sum(1) - logs
    return Process(z, rates, settings, factor, weights, evidence, y - noise * weights)


def _factorized(matrix: Tensor) -> Tensor:
    """With more jitter wherever rounding has left the matrix indefinite."""
    factor, failed = torch.linalg.cholesky_ex(matrix)
    for jitter in (1e-11, 1e-9, 1e-6, 1e-2) if failed.any() else ():
        matrix.diagonal(0, 1, 2).mul_(1 + jitter * (failed[:, None] > 0).double())
        factor, failed = torch.linalg.cholesky_ex(matrix)
    return factor  # type: ignore[no-any-return]


def _improved(
    settings: Tensor,
    z: Tensor,
    polynomials: Tensor,
    rough: Tensor,
    slopes: Tensor,
    noises: Tensor,
    factor: Tensor,
    weights: Tensor,
) -> Tensor:
    """One Newton step. With α the `weights` and Kᵢ = ∂K/∂θᵢ, the gradient is ½ (αᵀKᵢα − tr K⁻¹Kᵢ), and ½ αᵀKᵢK⁻¹Kⱼα
    stands in for the curvature. `slopes` times a squared distance in one coordinate is Kᵢ for that one's length.
    """
    inverse, alpha, size = torch.cholesky_inverse(factor), weights[..., None], z.shape[1]
    variances, inverse_squares = settings[:, :VARIANCES].exp(), 5 * (-2 * settings[:, VARIANCES:]).exp()
    sums = slopes @ torch.cat([alpha, alpha * z, alpha * z.square()], 2)
    by_lengths = z.square() * sums[..., :1] - 2 * z * sums[..., 1 : 1 + size] + sums[..., 1 + size :]
    pushes = [(polynomials @ weights.T).permute(2, 1, 0), rough @ alpha, noises.mT * alpha, by_lengths]
    both = inverse * slopes
    traces = [
        inverse.flatten(1) @ polynomials.flatten(1).T,
        (inverse * rough).sum((1, 2))[:, None],
        (noises * inverse.diagonal(0, 1, 2)[:, None]).sum(2),
        2 * (both.sum(2) @ z.square() - ((both @ z) * z).sum(1)),
    ]
    scales = torch.cat(
        [variances[:, :SMOOTH], torch.ones_like(alpha[:, 0]), variances[:, SMOOTH + 1 :], inverse_squares], 1
    )
    push, trace = torch.cat(pushes, 2) * scales[:, None], torch.cat(traces, 1) * scales
    precision, mean = _prior(size)
    gradient = 0.5 * ((push * alpha).sum(1) - trace) - (settings - mean) @ precision
    # A term that the data do not use shows no curvature that way, so its trace gives it some.
    curvature = 0.5 * push.mT @ (inverse @ push) + precision + (0.2 * trace.abs().clamp(max=5)).diag_embed()
    step = torch.linalg.solve_ex(curvature, gradient).result.nan_to_num(nan=0.0)
    return torch.clamp(settings + step.clamp(-LONGEST_STEP, LONGEST_STEP), LEAST_VARIANCE, -LEAST_VARIANCE)


def _prior(size: int) -> tuple[Tensor, Tensor]:
    """Its precision matrix and its mean."""
    mean = first_settings(1, size)[0]
    lengths = (
        torch.eye(size, dtype=mean.dtype, device="cpu") - TOGETHER**2 / (APART**2 + size * TOGETHER**2)
    ) / APART**2
    return torch.block_diag(mean.new_tensor(DEVIATIONS).pow(-2).diag(), lengths), mean
