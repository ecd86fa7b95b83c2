import strida as sd


def test_names_stay_text():
    graph = sd.Graph()
    graph.output("a\nb\\N", -graph.input('x"]; evil -> &lt;', (2,)))
    dot = graph.to_dot()
    assert r'label="x\"]; evil -> &amp;lt;"' in dot
    assert r'label="a\nb\\N"' in dot
    assert 'n0 -> n1 [label="float32 (2,)"]' in dot


def test_subgraphs_are_clusters():
    graph = sd.Graph()
    x = graph.input("x", ())
    graph.output("y", sd.cond(x > 0, sd.exp, sd.log, x))
    for dot in (graph.to_dot(), graph.compile().to_dot()):
        assert dot.count("subgraph cluster") == 2
        assert 'label="log"' in dot
