"""What happens on the host, whether or not it asks rdmad: holders, jobs, refusals and their history."""
