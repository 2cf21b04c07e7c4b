"""The operations, each defined once: policy applied to devices."""
