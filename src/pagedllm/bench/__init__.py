"""`pagedllm bench`: workloads, peers and floors."""
