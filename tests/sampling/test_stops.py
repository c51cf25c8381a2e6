from hypothesis import given, settings
from hypothesis import strategies as st

from nopal.sampling.stops import StopMatcher

words = st.text("abé\n", max_size=4)


def by_the_letter(text, stops):
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, found))], True
    return text, False


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(st.lists(words, max_size=8), st.lists(words.filter(bool), max_size=3))
def test_any_split_gives_the_text_before_the_first_stop(pieces, stops):
    matcher = StopMatcher(stops)
    text = "".join(map(matcher.push, pieces)) + matcher.flush()
    assert (text, bool(matcher.stop)) == by_the_letter("".join(pieces), stops)


def test_only_a_possible_stop_is_held_back():
    matcher = StopMatcher(["END"])
    assert [matcher.push(piece) for piece in ("aE", "N", "x", "EE")] == ["a", "", "ENx", "E"]
