"""Secure aggregation (Bonawitz et al., 2017; Bell et al., 2020). `protocol.py` describes the five phases."""
