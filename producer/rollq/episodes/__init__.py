"""Conversations of several turns.

Each turn is an ordinary job that names the turn before it. Those jobs and their results are the conversation's only
record, so budgets, the store and consumer groups apply to a turn as to any other job. `Session` makes such turns from
token ids. `Episode` makes them from messages, and keeps a log in Redis so that any process can take the next call.
"""
