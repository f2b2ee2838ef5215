"""Ready problems. Each function that returns a `Problem` is also a `problem=` option of the command line."""

from nnopt.catalog.combinatorial import knapsack, tsp
from nnopt.catalog.design import (
    cantilever,
    concrete_beam,
    four_variable,
    gear_train,
    ibeam,
    pressure_vessel,
    speed_reducer,
    spring,
    three_bar_truss,
    welded_beam,
)
from nnopt.catalog.families import (
    battery,
    battery_prices,
    dc3_convex,
    dc3_data,
    dc3_nonconvex,
    tvp_parabola,
    tvp_quadratic,
    tvp_wave,
)
from nnopt.catalog.functions import (
    ackley,
    damped_sine,
    exp_quadratic,
    griewank,
    rastrigin,
    rosenbrock,
    sphere,
    turned_ackley,
    turned_rastrigin,
    turned_valley,
)
from nnopt.catalog.grids import power_flow
from nnopt.catalog.quarter_car import suspension
from nnopt.catalog.stirred_tank import reactor, reactor_step
from nnopt.catalog.truss_files import truss
from nnopt.catalog.truss_sizing import Truss
from nnopt.catalog.trusses import truss10, truss18, truss25, truss72, truss200

__all__ = [
    "Truss",
    "ackley",
    "battery",
    "battery_prices",
    "cantilever",
    "concrete_beam",
    "damped_sine",
    "dc3_convex",
    "dc3_data",
    "dc3_nonconvex",
    "exp_quadratic",
    "four_variable",
    "gear_train",
    "griewank",
    "ibeam",
    "knapsack",
    "power_flow",
    "pressure_vessel",
    "rastrigin",
    "reactor",
    "reactor_step",
    "rosenbrock",
    "speed_reducer",
    "sphere",
    "spring",
    "suspension",
    "three_bar_truss",
    "truss",
    "truss10",
    "truss18",
    "truss25",
    "truss72",
    "truss200",
    "tsp",
    "turned_ackley",
    "turned_rastrigin",
    "turned_valley",
    "tvp_parabola",
    "tvp_quadratic",
    "tvp_wave",
    "welded_beam",
]
