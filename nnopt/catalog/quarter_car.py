"""A simulated family: a quarter car driven over a bump."""

import math

from nnopt.problem.definition import Problem
from nnopt.problem.simulator import Simulator
from nnopt.problem.variables import Real

BODY, WHEEL = 250.0, 40.0  # kg
TIRE = 200e3  # N/m
BUMP_LENGTH = 3.7  # m
DURATION, TIME_STEPS = 1.5, 300
GRAVITY = 9.81


def quarter_car(spring: float, damper: float, payload: float, speed: float, bump: float) -> dict[str, float]:
    """Integrates body and wheel in time, in SI units. The damper is twice as firm in rebound."""
    mass, tick, crossing = BODY + payload, DURATION / TIME_STEPS, BUMP_LENGTH / speed
    body = wheel = body_speed = wheel_speed = squares = 0.0
    travels, tire_loads = [], []
    for step in range(TIME_STEPS):
        # Leapfrog: positions advance by half a tick on either side of the forces.
        body, wheel = body + body_speed * tick / 2, wheel + wheel_speed * tick / 2
        road = bump * math.sin(math.pi * min(1.0, (step + 0.5) * tick / crossing)) ** 2
        rebound = body_speed - wheel_speed
        strut = spring * (body - wheel) + damper * rebound * (1 + math.tanh(rebound / 0.1) / 3)
        tire = TIRE * (road - wheel)
        body_speed, wheel_speed = (
            body_speed - strut / mass * tick,
            wheel_speed + (strut + tire) / WHEEL * tick,
        )
        body, wheel = body + body_speed * tick / 2, wheel + wheel_speed * tick / 2
        squares += (strut / mass) ** 2
        travels.append(abs(body - wheel))
        tire_loads.append(abs(tire))
    return {
        "acceleration": math.sqrt(squares / TIME_STEPS),
        "travel": max(travels) + payload * GRAVITY / spring,
        "tire_load": max(tire_loads) / ((mass + WHEEL) * GRAVITY),
    }


def suspension() -> Problem:
    """The spring and damper with the least RMS body acceleration, within limits on travel and tire load.

    Travel includes the sag under the payload. Tire load is the largest change, as a share of the static one.
    """
    return Problem(
        Simulator(quarter_car, version="1"),
        variables={"spring": (8e3, 60e3), "damper": (300, 4000)},
        parameters={
            "payload": Real(20, 150, nominal=80),
            "speed": Real(4, 14, nominal=8),
            "bump": Real(0.03, 0.08, nominal=0.06),
        },
        minimize="acceleration",
        limits={"travel": (None, 0.11), "tire_load": (None, 0.7)},
    )
