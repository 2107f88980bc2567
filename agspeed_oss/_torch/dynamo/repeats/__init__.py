"""Captures a repeated block once. A later module that is its twin gets copies of its nodes and its guards.

calls      notes each call of a module, and finds an earlier one that it repeats
effects    tells whether the side effects so far are those that the earlier call met
twins      pairs the objects of two modules that are built alike
template   proves that a twin would be traced alike, and adds its guards and inputs
copies     copies the nodes
"""
