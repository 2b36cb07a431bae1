"""Pools of K/V, their pages, and the tables that slots index."""
