import json

import pytest

from pagedllm.bench import contest
from pagedllm.bench.entries import Contender
from pagedllm.bench.report import Report
from pagedllm.bench.runs import AbsentError, Run, TooSlowError
from pagedllm.bench.workloads import Workload

JOB = Workload("job", [[1], [2]], [1, 3])
PLACE = ("workloads", "job")
RIGHT = [[5], [6, 7, 8]]


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    monkeypatch.setattr(contest, "tidy", lambda: None)


def scripted(name, *outcomes, answers=RIGHT, log=None, once=False):
    left = list(outcomes)

    def run():
        if log is not None:
            log.append(name)
        if isinstance(outcome := left.pop(0), BaseException):
            raise outcome
        return outcome if isinstance(outcome, Run) else Run(outcome, answers)

    return Contender(name, run, once)


def saved(folder):
    return json.loads((folder / "results.json").read_text())["workloads"]["job"]["contenders"]


@pytest.mark.parametrize(("rounds", "order"), [(2, "abcba"), (3, "abcbaab")])
def test_contenders_take_turns_and_are_compared_within_a_round(tmp_path, capsys, rounds, order):
    log = []
    contenders = [
        scripted("a", 4, 1, 2, log=log),
        scripted("b", 8, 2, 4, answers=[[5], [6, 7, 9]], log=log),
        scripted("c", 20, log=log, once=True),
    ]
    contest.hold(JOB, contenders, rounds, Report(tmp_path), PLACE)
    found = saved(tmp_path)
    assert "".join(log) == order
    assert [found[name]["seconds"] for name in "abc"] == [1, 2, 20]
    assert [(found[name]["ratio"], found[name]["equal_answers"]) for name in "bc"] == [(2, 1), (5, 2)]
    assert sorted(line.split()[0] for line in capsys.readouterr().out.splitlines()) == ["a", "b", "c"]


def test_a_peer_without_a_result_gets_a_reason_and_no_figure(tmp_path):
    contenders = [
        scripted("ours", 1, 1),
        scripted("absent", AbsentError("not here")),
        scripted("slow", TooSlowError(3)),
        scripted("broken", 1, KeyError("x")),
        scripted("short", 1, answers=[[5], [6]]),
    ]
    contest.hold(JOB, contenders, 2, Report(tmp_path), PLACE)
    _, *peers = saved(tmp_path).values()
    assert [peer["status"] for peer in peers] == ["absent", "unfinished", "failed", "failed"]
    assert all(peer.keys() == {"status", "reason"} for peer in peers)


def test_our_own_failure_is_raised():
    with pytest.raises(KeyError):
        contest.hold(JOB, [scripted("ours", KeyError())], 1, Report(None), PLACE)


def test_a_run_that_is_cut_off_keeps_what_it_had(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        contest.hold(JOB, [scripted("ours", 7), scripted("peer", KeyboardInterrupt())], 3, Report(tmp_path), PLACE)
    assert saved(tmp_path)["ours"]["seconds"] == 7


def test_the_wait_for_a_first_token_starts_at_its_arrival(tmp_path):
    job = Workload("job", JOB.prompts, JOB.answer_lengths, arrivals=[0, 10])
    contest.hold(job, [scripted("ours", Run(20, RIGHT, [[1], [13, 14, 16]]))], 1, Report(tmp_path), PLACE)
    found = saved(tmp_path)["ours"]
    assert found["first_token"] == pytest.approx({"p50": 2, "p99": 2.98})
    assert found["between_tokens"] == pytest.approx({"p50": 1.5, "p99": 1.99})
