"""Mondrian forests (Lakshminarayanan, Roy and Teh, 2014 and 2016). docs/mondrian.md describes the model."""

lazy from algorithms.mondrian.forest import MondrianForest
lazy from algorithms.mondrian.spec import MondrianSpec
lazy from algorithms.mondrian.training import check_mondrian_memory, grow_mondrian

__all__ = ["MondrianForest", "MondrianSpec", "check_mondrian_memory", "grow_mondrian"]
