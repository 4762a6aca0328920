"""Runs whose master outlives the caller.

The caller (`run`) sends requests, in process or over SSH, to `service`, which works on the run's folder
(`store`) and starts (`launch`) the `master`. Nothing listens: service and master meet only in files.
"""
