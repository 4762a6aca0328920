"""A module of the user's own, beside the flow."""

from prefect import task

FACTOR = 1


def scale(x):
    return x * FACTOR


@task
def scaled(x):
    return scale(x)
