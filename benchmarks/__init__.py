"""Each line is measured beside its baseline, in interleaved rounds of one run. See docs/performance.md."""
