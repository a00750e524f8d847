"""The plain step, which is all that a model with only lookups runs. It imports no feature.

Read `tracking`, `hearing` and `table` first, which make up the owner of a parameter. A forward pass
then goes through `tensor`, `request` and `lookup`, a backward pass through `backward`, and a step
through `step`, `update` and `decide`. `prices`, `worth` and `leaving` keep a table from lazy steps
where those would be slower.

- *Stock* is torch's own, as in a stock optimizer.
- A *slot* is one tensor of a parameter's optimizer state, such as `exp_avg`.
- A *tracked* tensor has one of our classes, so its table *hears* of each use. A *plain* one has its
  own class.
- A tensor is *on the dispatcher* if each operator on it calls our `__torch_dispatch__`.
- A table is *exposed* if something could read its memory without the table's hearing of it.
- A *row gradient* looks dense, and holds only the rows that were looked up.
- The *guard* is the hook that copies a gradient's memory if others could change it.
- A *steady* table repeats its last decision, so its lookups and steps take the *short path*.
- A *binding* is the executor and the operand that serve a table's steps.
- A table's *ledger* weighs what lazy steps save. While they do not pay, the table is *away*.
- A *recorder* takes the place of a rule where the program's own code steps the table.
"""
