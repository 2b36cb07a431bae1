"""The KV cache and the recurrent states: their groups, their plan, the page allocator, and the device's pools."""
