"""From files to problems."""

from data.problems import load_problems

__all__ = ["load_problems"]
