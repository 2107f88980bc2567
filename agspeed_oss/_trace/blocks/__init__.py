"""Differentiates a repeated block once. The joint graph is that of a full trace, so nothing later knows.

outline   puts one call in the place of each repeat in Dynamo's graph
calls     traces the first call of a kind between boundary ops, and each later one as a single op
inline    replaces those single ops in the joint graph by copies of what lies between the boundaries
"""
