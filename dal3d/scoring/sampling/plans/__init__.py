"""Execution plans, one per module. `base.ExecutionPlan` is their interface."""
