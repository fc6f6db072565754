"""What runs a row's tests inside the sandbox, with the solution in a process of its own.

These modules import only each other, the standard library and pytest. They load for every sample,
so an import that is slow or seldom needed is made where it is used.
"""
