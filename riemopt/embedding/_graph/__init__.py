"""Graphs of named nodes.

Other folders take `Edges` (edges), `EdgeCollector` (collector), which every source of edges fills, what
column titles mean (titles), the spanning `Forest` (forest) and `csr` and `pattern` (sparse).
"""
