"""Finished trees and operations on them, independent of how they were trained."""
