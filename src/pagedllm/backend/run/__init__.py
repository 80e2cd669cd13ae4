"""`pagedllm run` and `enable()`: paging every model of a process and of its children, and reporting on it."""
