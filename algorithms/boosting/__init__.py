"""Gradient boosting in XGBoost's manner, within a budget of memory. docs/boosting.md describes it."""

lazy from algorithms.boosting.spec import BoostingSpec
lazy from algorithms.boosting.training import Report, check_boosting_memory, grow_boosted, least_boosting_bytes

__all__ = ["BoostingSpec", "Report", "check_boosting_memory", "grow_boosted", "least_boosting_bytes"]
