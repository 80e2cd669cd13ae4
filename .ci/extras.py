"""Install the wheel alone and with each extra, with only what it declares, and use each once.

Every environment borrows the torch that is installed here, and an extra's lies on top of the plain one.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
SAVE = "import tiny; tiny.model().save_pretrained('model'); tiny.tokenizer().save_pretrained('model')"
PLAIN = """
import sys, pagedllm
from pagedllm.cli import app
assert pagedllm.__file__.startswith(sys.prefix)
app(["generate", "Hello", "--model", "model", "--max-tokens", "4"])
"""
USES = {
    "langchain": """
from langchain_pagedllm import ChatPagedLLM, PagedLLM
llm = PagedLLM.from_model_id("model", device=-1, pipeline_kwargs={"max_new_tokens": 4})
assert llm.invoke("Hello").startswith("Hello")
assert ChatPagedLLM(llm=llm).invoke("Hello").usage_metadata["output_tokens"]
""",
    "llama-index": """
from llama_index.llms.pagedllm import PagedLLM
assert PagedLLM("model", device_map="cpu", max_new_tokens=4).complete("Hello").raw["usage"]["completion_tokens"]
""",
    "server": """
import http.client, json, socket, threading, uvicorn, pagedllm, pagedllm.server
listening = socket.create_server(("127.0.0.1", 0))
server = uvicorn.Server(uvicorn.Config(pagedllm.server.app(pagedllm.LLM("model")), log_level="warning"))
thread = threading.Thread(target=server.run, args=([listening],))
thread.start()
try:
    client = http.client.HTTPConnection(*listening.getsockname(), timeout=120)
    body = json.dumps({"model": "model", "prompt": "Hello", "max_tokens": 4})
    client.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
    assert json.load(client.getresponse())["usage"]["completion_tokens"]
finally:
    server.should_exit = True
    thread.join()
""",
    "prometheus": "import pagedllm.prometheus",
    "ray": "import pagedllm.ray",
    "bench": "import pagedllm.bench.plots",
}


def run(*command: object, **options: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))}\n{done.stdout}{done.stderr}")


def link(name: str, folder: Path) -> None:
    """Make `folder` hold an installed package and those that it needs, but none that only lie beside them."""
    found = metadata.distribution(name)
    for top in {file.parts[0] for file in found.files or ()} - {"..", "__pycache__"}:
        if not (folder / top).is_symlink():
            (folder / top).symlink_to(found.locate_file(top))
    for needed in map(Requirement, found.requires or ()):
        if needed.marker is None or needed.marker.evaluate({"extra": ""}):
            link(needed.name, folder)


def check(place: Path, package: str, beneath: list[Path], program: str) -> Path:
    """Run `program` in a new environment that has `package`, and return that environment's packages."""
    venv.create(place, symlinks=True)
    site, python = Path(sysconfig.get_path("purelib", "venv", {"base": place})), place / "bin" / "python"
    (site / "beneath.pth").write_text("\n".join(map(str, beneath)))
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", package)
    run(python, "-I", "-c", program, cwd=place.parent, timeout=600)
    print(f"{Path(package).name} works", flush=True)
    return site


def main(work: Path) -> None:
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras.keys() - {"dev"} == USES.keys(), "Each extra needs a use in this file."
    (torch := work / "borrowed").mkdir()
    link("torch", torch)
    with ThreadPoolExecutor(2) as threads:
        support = os.environ | {"PYTHONPATH": str(ROOT / "tests" / "support")}
        saved = threads.submit(run, sys.executable, "-c", SAVE, cwd=work, env=support)
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", work, ROOT)
        (wheel,) = work.glob("*.whl")
        saved.result()
        plain = check(work / "plain", str(wheel), [torch], PLAIN)
        list(
            threads.map(lambda name: check(work / f"with-{name}", f"{wheel}[{name}]", [plain, torch], USES[name]), USES)
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
