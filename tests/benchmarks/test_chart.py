from xml.etree import ElementTree

from benchmarks import chart


def table(title, **speed_ups):
    rows = [{"name": name, "figures": {"speed-up": ratio}} for name, ratio in speed_ups.items()]
    return {"title": title, "rows": rows}


def test_a_bar_is_the_median_of_the_runs_that_have_its_case():
    runs = [
        [table("chosen", a=1.0, b=0.5), table("other", a=50.0)],
        [table("chosen", a=9.0)],
        [table("chosen", a=2.0)],
    ]
    assert chart.median_speed_ups(runs, ["chosen"]) == {"a": 2.0, "b": 0.5}


def test_losses_are_drawn_and_large_wins_fit():
    picture = ElementTree.fromstring(chart.draw("A & B", {"win": 12.0, "loss": 0.5}))
    _, win, loss = picture.findall("{*}rect")
    assert (win.get("fill"), loss.get("fill")) == (chart.WIN, chart.LOSS)
    assert int(win.get("x")) + int(win.get("width")) < chart.WIDTH
