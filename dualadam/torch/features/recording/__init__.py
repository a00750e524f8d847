"""Recorded steps, which make a program's own optimizer, moving average or constraint lazy.

That code runs as it is written. But its operators on a table are only added to a *record*, which
ends at the next lookup. The batch's rows then take the record by torch's own operators. For all
other rows it becomes a *formula*, which they replay when they are next read, as under any rule that
has no closed form. An operator that cannot be recorded flushes the table first, which runs the
record on all rows.

`recorder` leads one table through this, so read it first. docs/architecture.md maps the rest.
"""
