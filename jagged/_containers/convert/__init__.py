"""Other forms of data, to and from the arrays of a keyed jagged tensor.

No library is imported until one of its objects has been handed in or asked for.
"""
