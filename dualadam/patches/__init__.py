"""Every change that dualadam makes to a framework: one file for each backend.

These files import no framework, and apply nothing. `dualadam.patching` has the mechanism.
"""
