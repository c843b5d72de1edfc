"""Requests and episodes over any number of engines: the pool, and the OpenAI-compatible server in front of it.

May import ``engines`` and what lies below it.
"""
