"""What Linux says and takes: sysfs, netlink, procfs and memory."""
