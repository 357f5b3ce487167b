"""Infers an op's results, and whether eager accepts the call, without computing them."""
