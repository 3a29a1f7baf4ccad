"""Runs the analyses that a task allows and lays them out on one page."""
