"""`rdmactl doctor`: gathers the evidence that `policy.diagnosis` judges."""
