"""Captures a graph's programs in CUDA graphs, and replays them.

manager     decides for each call whether it is captured, replayed or launched plainly
warm_up     learns from plain calls what a capture may assume
capturable  a program in the form that is captured: without the host's work, and with its results passed in
graph       one CUDA graph, and how tensors get into it and out
capture     forward's graph and backward's, and the pool that they share with others
validation  compares a capture with plain launches, and times the two
"""
