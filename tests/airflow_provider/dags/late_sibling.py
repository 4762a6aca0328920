"""A module that is only imported inside a function."""


def negate(x):
    return -x
