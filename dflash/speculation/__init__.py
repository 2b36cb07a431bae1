"""Speculation: the proposers that draft tokens, and the policy that sizes each step."""
