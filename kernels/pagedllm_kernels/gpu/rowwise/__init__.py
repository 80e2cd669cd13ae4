"""A Triton kernel for each distinct `Rowwise`, written as source when a program is lowered.

A value is never computed for its own sake. Each result asks for its operands at the columns that it needs, so a `Pick`
only changes the addresses that are loaded, and everything stays in registers. What cannot, such as a router's choices,
passes through scratch memory and a barrier.
"""
