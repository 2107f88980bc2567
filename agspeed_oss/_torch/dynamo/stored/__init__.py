"""Stores what Dynamo made of a whole call, so that another process need not trace it.

captures      records a capture, and replays one in place of tracing
guards        its guards, and what else it took from the live objects
fingerprints  describes those objects alike in every process
graphs        its graph, with the inputs and the example values
pickling      refuses whatever would not mean the same in another process
"""
