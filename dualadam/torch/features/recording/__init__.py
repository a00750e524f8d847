"""Recorded steps, which make any code lazy that treats each row of a table by itself.

The program's own optimizer, moving average or constraint runs as it is written. But its operators
on a table are only added to a *record*, which ends at the next lookup. The batch's rows then take
the record by torch's own operators. For all other rows it becomes a *formula*, which they replay
when they are next read, as under any rule that has no closed form. Any operator that cannot be
recorded flushes the table first, which runs the record on all rows.

`recorder` leads one table through this, so read it first. `calls` reads what reaches the
dispatcher, `operators` gives each operator's `formula`, `record` holds and runs them, and `replay`
takes a lazy step. `companions` finds the tensors that belong with a table, such as its optimizer's
state. `habits` starts recording beside an optimizer that has a rule of its own.
"""
