"""Reading a linear layer's weights where its library keeps them, one file for each. No library is imported here.

A reader gives `None` for all that it does not recognise exactly, which then runs its own code.
"""
