import tracemalloc

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nopal.errors import ModelError
from nopal.text.jinja import budget
from nopal.text.jinja.sandbox import Template

MESSAGES = [{"role": "user", "content": " a b\nc "}, {"role": "assistant", "content": "<D>"}]
BIG = "{% set s = 'x' * 100000 %}"


def render(source):
    return Template(source, "the template").render(messages=MESSAGES)


def doubling(first, step):
    start = "{% set n = namespace(v=" + first + ") %}{% for _ in range(200) %}"
    return start + "{% set n.v = " + step + " %}{% endfor %}{{ n.v }}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages | selectattr('role', 'in', ['user']) | map(attribute='role') | join('|') }}",
        "{% for m in messages[::-1] if m.role %}{{ loop.last ~ loop.length }}{% endfor %}",
        "{% for k, v in messages[0].items() | sort %}{{ k.upper() + v.strip() }}{% endfor %}",
        "{% macro f(a=2) %}{{ a * 2 }}{{ caller() }}{% endmacro %}{% call f('x') %}y{% endcall %}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}",
        "{% set t %}{{ messages[0].content }}{% endset %}{{ t|trim|indent(2)|replace('a', 1) }}",
        "{% filter upper %}a{% endfilter %}{{ messages[1].content | e }}{{ '<' | safe }}",
        "{{ '%s-%03d' % ('a', 7) }}{{ '{}:{x}'.format(1, x=2) }}{{ '%s' | format(2 ** 5 // 3) }}",
        "{{ ', '.join(messages | map(attribute='role')) }}{{ 'a b'.split()[-1] }}{{ 4 is even }}",
        "{{ absent }}{{ absent | default('d') }}{{ messages[0].get('x', {'a': (1, 2)}) }}",
        "{% set a, b = 1, 2 %}{{ a < b < 3 }}{{ messages[0].content.text is defined }}",
        "{% set n = namespace(v=[]) %}{% set n.v = n.v + [1] %}{{ n.v | sum }}{{ 'e' is filter }}",
    ],
)
def test_metering_changes_no_output(source):
    plain = ImmutableSandboxedEnvironment().from_string(source)
    assert render(source) == plain.render(messages=MESSAGES)


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__ }}",
        "{{ raise_exception.__globals__ }}",
        "{{ cycler.__init__.__globals__ }}",
        "{{ messages['__class__'] }}",
        "{{ '{0.__class__}'.format(1) }}",
        "{{ messages | map(attribute='__class__') | list }}",
        "{{ messages.append(1) }}",
        "{{ (1).to_bytes(1000, 'big') }}",
        "{{ 'a'.expandtabs(9) }}",
        "{% autoescape true %}{% endautoescape %}",
    ],
)
def test_pythons_internals_are_out_of_reach(source):
    with pytest.raises(ModelError, match=r"may not use|not available"):
        render(source)


@pytest.mark.parametrize(
    "inner",
    [
        "{% for b in r %}{% endfor %}",
        "{% for b in r if false %}{% endfor %}",
        "{{ r | select('none') | join }}",
    ],
)
def test_an_endless_loop_is_stopped(monkeypatch, inner):
    monkeypatch.setattr(budget, "SECONDS", 0.05)
    with pytest.raises(ModelError, match="ran for more than"):
        render("{% set r = range(99999) %}{% for a in r %}" + inner + "{% endfor %}")


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'x' * 10**9 }}",
        "{{ 10**8 * [1] }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ range(10**9) | list }}",
        "{{ 'x' | center(10**9) }}",
        "{{ 'x'.zfill(10**9) }}",
        "{{ 'a\nb' | indent(10**9) }}",
        "{{ '%999999999s' % 1 }}",
        "{{ '%*s' % (10**9, 1) }}",
        "{{ '{:999999999}'.format(1) }}",
        "{{ '{:{}}'.format(1, 10**9) }}",
        "{{ '%999999999s' is odd }}",
        "{{ [[1]] | tojson(indent=10**9) }}",
        "{{ 1 | round(-999999999) }}",
        "{{ [[1]] | sum(start=[]) }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% macro f() %}{{ f(varargs, varargs) }}{% endmacro %}{{ f() }}",
        "{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}",
        BIG + "{{ s | replace('', s) }}",
        BIG + "{{ s.replace('x', s) }}",
        BIG + "{{ range(9999) | join(s) }}",
        BIG + "{{ s.join(range(9999) | map('string')) }}",
        BIG + "{{ range(9999) | map('center', 100000) | list }}",
        BIG + "{{ [s] * 9999 }}",
        BIG + "{{ s.strip('y' * 99999 + 'x') }}",
        BIG + "{% for _ in range(9999) %}{{ s }}{% endfor %}",
        BIG + "{{ s" + " ~ s" * 3000 + " }}",
        "{% set t %}{% for _ in range(99999) %}" + "x" * 9999 + "{% endfor %}{% endset %}",
        doubling("'x'", "n.v ~ n.v"),
        doubling("'x'", "n.v + n.v"),
        doubling("1", "[n.v, n.v]"),
        doubling("1", "dict(a=n.v, b=n.v)"),
        doubling("3", "n.v * n.v"),
        doubling("'\\\\'", "n.v | tojson"),
    ],
    ids=lambda source: source[-48:],
)
def test_a_huge_value_is_refused_before_it_is_made(monkeypatch, source):
    monkeypatch.setattr(budget, "MAX_BYTES", 8 << 20)
    template = Template(source, "the template")
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=r"was stopped|Range too big|needs a number"):
            template.render(messages=MESSAGES)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def test_an_oversized_or_deeply_nested_source_is_refused():
    with pytest.raises(ModelError, match="limit is 65536"):
        render("x" * 70000)
    with pytest.raises(ModelError, match="cannot be compiled"):
        render("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}")
