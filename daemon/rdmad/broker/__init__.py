"""Grants and MAD queues: policy applied to devices."""
