"""One small verbs interface, with two providers: libibverbs and the simulator."""
