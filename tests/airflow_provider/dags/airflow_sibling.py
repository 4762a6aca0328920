"""A module beside the DAG files that imports Airflow for the sake of one function."""

from airflow.sdk import Variable

OFFSET = 100


def shift(x):
    return x + OFFSET


def look_up(x):
    return Variable.get(x)
