"""The client library. Its public names are those that `rdmad` exports."""
