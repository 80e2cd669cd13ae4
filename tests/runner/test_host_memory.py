import psutil
import pytest
import torch

import tiny
from pagedllm import LLM, InvalidRequestError
from pagedllm.runner import host_memory

V2 = "cgroup2 cgroup2 rw"
V1 = "cgroup cgroup rw,memory"


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Makes up /proc/self and a tree of cgroups. The process's memory maps stay the real ones."""
    (tmp_path / "maps").symlink_to(host_memory._PROCESS / "maps")
    monkeypatch.setattr(host_memory, "_PROCESS", tmp_path)

    def make(groups, kind, files, root="/"):
        (tmp_path / "cgroup").write_text(f"{groups}\n")
        mounts = f"1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:9 {root} {tmp_path}/a\\040tree rw shared:4 - {kind}\n"
        (tmp_path / "mountinfo").write_text(mounts)
        for name, value in files.items():
            path = tmp_path / "a tree" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")

    return make


@pytest.mark.parametrize(
    ("groups", "root", "files"),
    [
        ("0::/", "/", {"memory.max": 1000, "memory.high": "max", "memory.current": 300}),
        ("0::/", "/", {"memory.max": 5000, "memory.high": 1000, "memory.current": 300}),
        ("0::/a:b", "/", {"a:b/memory.max": 1000, "a:b/memory.current": 300, "other/memory.max": 1}),
        ("0::/pod/box", "/", {"pod/box/memory.max": 900, "pod/memory.max": 1000, "pod/memory.current": 300}),
        ("0::/pod/box/task", "/pod/box", {"task/memory.max": 700, "memory.max": 800}),
        ("0::/elsewhere", "/pod/box", {"memory.max": 700}),
        (
            "0::/",
            "/",
            {
                "memory.max": 1000,
                "memory.current": 950,
                "memory.stat": "file 900\nshmem 150\nactive_file 400\ninactive_file 350\nfile_mapped 100",
            },
        ),
    ],
    ids=["namespace", "high", "host", "ancestor", "part of the tree", "moved", "page cache"],
)
def test_version_2(container, groups, root, files):
    container(groups, V2, files, root)
    assert host_memory.available_bytes([]) == 700


@pytest.mark.parametrize(
    ("root", "files"),
    [
        ("/docker/box", {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 300}),
        ("/", {"docker/box/memory.limit_in_bytes": 2**63 - 4096, "docker/memory.limit_in_bytes": 700}),
        (
            "/docker/box",
            {
                "memory.usage_in_bytes": 950,
                "memory.stat": "hierarchical_memory_limit 1000\ninactive_file 1\n"
                "total_active_file 400\ntotal_inactive_file 350\ntotal_mapped_file 100",
            },
        ),
    ],
    ids=["own", "ancestor", "hidden ancestor and page cache"],
)
def test_version_1(container, root, files):
    container("5:cpu,cpuacct:/other\n4:memory:/docker/box\n0::/", V1, files, root)
    assert host_memory.available_bytes([]) == 700


@pytest.mark.parametrize("files", [None, {"memory.max": "max"}, {"memory.max": 10**6}])
def test_the_machine_bounds_it_too(container, monkeypatch, files):
    memory = psutil.virtual_memory()._replace(available=700)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    if files:
        container("0::/", V2, files)
    assert host_memory.available_bytes([]) == 700


def test_the_pool_and_its_idle_pages_stay_within_the_limit(container):
    container("0::/", V2, {"memory.max": 50 * tiny.PAGE_BYTES, "memory.current": 30 * tiny.PAGE_BYTES})
    model = tiny.model()
    llm = LLM(model)

    for seed in range(4):
        rows = tiny.prompts(60, 60, 60, seed=seed)
        outputs = llm.generate(tiny.as_prompts(rows), tiny.greedy(4))

    assert [output.outputs[0].token_ids for output in outputs] == [tiny.solo(model, row, 4) for row in rows]
    assert llm.stats().peak_running < 3
    with pytest.raises(InvalidRequestError, match="the KV pool holds 160"):
        llm.generate(tiny.as_prompts(tiny.prompts(161)), tiny.greedy(1))


@pytest.mark.skipif(not psutil.LINUX, reason="needs /proc")
def test_mapped_weights_keep_their_room_before_they_are_read(container, tmp_path):
    model = tiny.model()
    torch.save(model.state_dict(), tmp_path / "weights")
    model.load_state_dict(torch.load(tmp_path / "weights", mmap=True), assign=True)
    container("0::/", V2, {"memory.max": sum(weight.nbytes for weight in model.parameters()) + 20 * tiny.PAGE_BYTES})

    with pytest.raises(InvalidRequestError, match="the KV pool holds 160"):
        LLM(model).generate(tiny.as_prompts(tiny.prompts(161)), tiny.greedy(1))
