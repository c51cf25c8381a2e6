"""C decodes several steps in a row, and nobody can tell."""

import pytest

import nopal
from decoders import decoder, ids
from nopal.engine import planner
from nopal.engine.native import ffi, lib


@pytest.mark.parametrize("given", [{"temperature": 0}, {"seed": 3, "temperature": 1.5}])
def test_replies_are_those_of_single_steps(kind, path, steps, monkeypatch, given):
    def replies(**more):
        with nopal.load(path, draft=None) as model:
            session = model.session()
            found = [session.generate(ids(50), max_tokens=100, **given, **more)]
            found += model.generate_batch([ids(3), ids(70)], max_tokens=100, **given, **more)
            return [(r.tokens, r.finish_reason) for r in found], session.eval([5]).tolist(), found

    *quick, found = replies()
    stop, count = found[0].text[30:34], len(steps)
    quick_stopped = replies(stop=[stop] if stop else [])[:2]
    monkeypatch.setattr(planner, "MOST_STEPS", 1)
    steps.clear()
    assert replies()[:2] == tuple(quick)
    assert count < len(steps) or "recurrent" in kind
    assert replies(stop=[stop] if stop else [])[:2] == quick_stopped
    assert not any(reply.stats.drafted_tokens for reply in found)


def test_a_run_stops_where_lookup_has_a_guess(tmp_path, monkeypatch):
    path = decoder("plain").write(tmp_path / "m.gguf")

    def accepted():
        return (
            nopal.load(path).generate(ids(9), max_tokens=200, temperature=0).stats.accepted_tokens
        )

    in_runs = accepted()
    monkeypatch.setattr(planner, "MOST_STEPS", 1)
    assert in_runs == accepted() > 0


@pytest.mark.parametrize(
    ("tokens", "most", "expected"),
    [
        ([1], 4, (0, 0)),
        ([1, 2, 3, 9, 3, 1, 2, 3], 9, (3, 3)),
        ([7] * 9, 4, (4, 8)),
        ([5, 1, 5, 2, 5], 4, (1, 3)),
    ],
)
def test_the_longest_and_then_the_latest_repeat_is_found(tokens, most, expected):
    text = ffi.new(
        "np_text *", {"ids": (kept := ffi.new("int32_t[]", tokens)), "length": len(kept)}
    )
    assert (lib.np_find_repeat(text, most), text.end) == expected
