from pagedllm.bench import simulation


def test_requests_fill_the_pages_that_they_hold():
    full = simulation.occupancy()
    assert 1 > full.paged >= 0.96
    assert full.contiguous < full.contiguous_exact < 0.9


def test_the_host_cost_can_be_timed_without_a_model():
    assert simulation.host_step_seconds(requests=8, context=40).prepare > 0
