"""The books outlive the process, though not the boot."""
