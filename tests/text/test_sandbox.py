import tracemalloc

import pytest

from minillm import MinillmError, ModelError
from minillm.text.chat import sandbox
from minillm.text.chat.template import ChatTemplate
from tests.text.conversations import ASK, say
from tests.text.vocabularies import make_tokenizer

TOKENIZER = make_tokenizer("qwen2")
START = "{% set big = 'x' * 500000 %}{% set ns = namespace(a='x') %}"


def render(source, messages=(ASK,)):
    return ChatTemplate(source, TOKENIZER).render(messages)


def repeat(body, times=1000):
    return f"{{% for i in range({times}) %}}{body}{{% endfor %}}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__[0] }}",
        "{{ raise_exception.__globals__['json'] }}",
        "{{ '{0.__class__.__name__}'.format(1) }}",
        "{{ '' | attr('__class__') }}",
        "{{ cycler.__init__.__globals__ }}",
        "{{ messages.append(1) }}",
        "{{ dict.update(messages[0], a=1) }}",
        "{% include 'other.jinja' %}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
        "{% for i in [1] %}" * 30 + "{% endfor %}" * 30,
        "x" * (sandbox.MAX_SOURCE + 1),
    ],
    ids=lambda source: source[:40],
)
def test_a_template_reaches_nothing_of_python(source):
    with pytest.raises(MinillmError, match="the chat template"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        repeat(repeat(repeat(""))),
        "{% for a in big %}{% for b in big if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(40) }}",
        "{% set ns.a = [] | select %}{% for a in big %}{% for b in big %}{% set ns.a = ns.a | default %}"
        "{% endfor %}{% endfor %}",
    ],
    ids=lambda source: source[:40],
)
def test_a_template_cannot_run_for_ever(source, monkeypatch):
    monkeypatch.setattr(sandbox, "SECONDS", 0.1)
    with pytest.raises(ModelError, match="runs too long"):
        render(START + source)


# Unchecked, each would take a hundred megabytes or so: enough to show, and harmless.
@pytest.mark.parametrize(
    "source",
    [
        "{{ 'x' * 100000000 }}",
        "{{ (20000000 * [1]) | length }}",
        "{{ 9 ** 100000 }}",
        "{% set ns.a = 9 %}" + repeat("{% set ns.a = ns.a * ns.a %}", 16),
        repeat("{{ big }}", 200),
        "{% set text %}" + repeat("x" * 1000, 100000) + "{% endset %}",
        repeat("{% set ns.a = ns.a + ns.a %}", 27),
        repeat("{% set ns.a = ns.a ~ ns.a %}", 27),
        "{{ " + " ~ ".join(["big"] * 100) + " }}",
        "{% set ns.a = big %}" + repeat("{% set ns.a = [ns.a, ns.a] %}", 8) + "{{ ns.a }}",
        "{% set ns.a = big %}" + repeat("{% set ns.a = dict(a=ns.a, b=ns.a) %}", 8) + "{{ ns.a }}",
        "{{ ([{1: big}.items().mapping] * 200) | string }}",
        "{{ big.replace('x', 'y' * 200) }}",
        "{{ big | replace('', 'y' * 200) }}",
        "{{ big.join('y' * 200) }}",
        "{{ range(200) | join(big) }}",
        "{{ 'a\nb' | indent(100000000) }}",
        "{{ [[1]] | tojson(indent=30000000) }}",
        "{{ range(200) | list | tojson(separators=(big, big)) }}",
        "{{ 'x'.center(100000000) }}",
        "{{ '%100000000s' % 'x' }}",
        "{{ '%(a)100000000s' % {'a': 'x'} }}",
        "{{ '%X%100000000X' % (1, 1) }}",
        "{{ '%*s' | format(100000000, 'x') }}",
        "{{ '{:100000000}'.format('x') }}",
        "{{ '{:{}}'.format('x', 100000000) }}",
        "{{ ('{0}' * 200).format(big) }}",
        "{{ big.rfind('xy' + 'x' * 2000) }}",
    ],
    ids=lambda source: source[:50],
)
def test_a_template_cannot_fill_the_memory(source):
    template = ChatTemplate(START + source, TOKENIZER)
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=r"too much text|not allowed|too high"):
            template.render([ASK])
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_the_budget_grows_with_the_conversation():
    text = "word " * 600_000
    source = "{{ ('<' + messages[0].content | trim).replace('a rather long needle', '') | tojson }}"
    assert render(source, [say("user", text)]) == f'"<{text.strip()}"'
