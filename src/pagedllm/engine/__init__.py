"""Requests, their scheduling and pages, and the thread that runs the steps."""
