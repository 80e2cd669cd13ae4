from pagedllm.cli import app

app(prog_name="pagedllm")
