import time


def wait_until(condition, seconds=30):
    """The condition's first true value. Fails the test if there is none in time."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Still false after {seconds} s: {condition}")
        time.sleep(0.01)
    return result
