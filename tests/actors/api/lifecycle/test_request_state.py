from actors.api.lifecycle.request_state import RequestState


def test_a_wait_that_has_ended_is_not_named_as_what_the_request_waits_for():
    state = RequestState("name", 0, 0.0, set())
    with state.waiting_here("its images to download"):
        assert state.waiting_for == "its images to download"
    assert state.waiting_for == "its next stage"
