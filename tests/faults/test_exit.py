"""A process ends promptly and silently, and a pool leaves nothing behind."""


def test_every_ending_is_prompt_and_silent_and_exit_handlers_can_write(link):
    codes = link.run("exiting")

    assert set(codes.values()) == {0}, codes
    assert link.db.sql("SELECT count(*) FROM notes") == [(5,)]  # What the "writes" endings wrote.


def test_pool_leaves_no_thread_descriptor_or_connection(slow_link):
    seen = slow_link.run("leftovers")

    nothing = {"threads": 0, "descriptors": 0, "connections": 0}
    assert seen["leftovers"] == dict.fromkeys(["unused", "disposed", "closed", "dropped"], nothing)
    assert seen["pools alive"] == 0


def test_no_thread_begins_after_the_exit_handlers(slow_link):
    assert slow_link.run("slow_threads") == {"begun": 1, "another": False}
