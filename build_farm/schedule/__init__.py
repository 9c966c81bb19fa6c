"""Deciding which task runs where and when."""
