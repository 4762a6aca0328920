"""A driven, damped oscillator: x'' + 2 damping x' + x = cos(frequency t)."""

import math


def simulated_amplitude(frequency: float, damping: float) -> float:
    """Integrate with Runge-Kutta until the start is forgotten, and measure the swing."""

    def slope(t: float, state: complex) -> complex:
        x, v = state.real, state.imag
        return complex(v, math.cos(frequency * t) - 2 * damping * v - x)

    step, state = 0.05, 0j
    for n in range(round(15 / damping / step)):
        t = n * step
        k1 = slope(t, state)
        k2 = slope(t + step / 2, state + step / 2 * k1)
        k3 = slope(t + step / 2, state + step / 2 * k2)
        k4 = slope(t + step, state + step * k3)
        state += step / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return math.hypot(state.real, state.imag / frequency)


def exact_amplitude(frequency: float, damping: float) -> float:
    return 1 / math.hypot(1 - frequency**2, 2 * damping * frequency)
