"""A backend for any store that can keep messages in order of time.

A store implements `store.Store`. Batching, leases, waking and reconnecting are written here, once.
"""
