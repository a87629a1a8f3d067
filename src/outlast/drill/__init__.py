"""Rehearsing failures: run a job unbroken and with faults, and compare the results."""
