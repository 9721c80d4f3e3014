"""Marks, search, pictures and passes, on saved pages."""

import re

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import compiler_lab as lab
from tests.browser.jupyter import marked, more, pane, press, screenshot


@pytest.fixture
def show(page, tmp_path):
    def show(report):
        assert report.kernels and not report.errors
        report.save(tmp_path / "report.html")
        page.goto((tmp_path / "report.html").as_uri())
        return page.locator(".cl-explorer")

    return show


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)
        self.layers = nn.ModuleList(nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)), nn.GELU()) for _ in range(4))
        self.head = nn.Sequential(*(nn.Linear(8, 8) for _ in range(12)), nn.Softplus())

    def forward(self, x):
        x = self.shared(self.norm(self.shared(x)))
        for layer in self.layers:
            x = layer(x) * x
        return self.head(x)


@pytest.fixture(scope="module")
def blocks():
    with torch.no_grad():
        return lab.explain(Blocks())(torch.ones(4, 8))


@pytest.fixture(scope="module")
def step():
    layer, norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def step(x, scale):
        hidden = layer(norm(layer(x)))
        scaled = hidden.sin() * scale
        loss = scaled.sum()
        loss.backward()

    return lab.explain(step)(torch.ones(4, 8), 3)


def test_typing_stays_at_a_match_and_says_how_many_there_are(show, blocks):
    explorer = show(blocks)
    press(explorer, "FX graph")
    fx, keyboard = pane(explorer, "fx"), explorer.page.keyboard
    tally, found = fx.locator(".cl-search").get_by_role("status"), fx.locator(".cl-match.cl-cursor")
    press(fx, "Find")
    keyboard.type("F.gelu")
    expect(found).to_contain_text(re.compile("^gelu: "))
    expect(tally).to_have_text("1 of 4")
    for key, text in (("Enter", "2 of 4"), ("(", "2 of 4"), ("Shift+Enter", "1 of 4"), ("Shift+Enter", "4 of 4")):
        keyboard.press(key)
        expect(tally).to_have_text(text)
    screenshot(explorer, "search")
    keyboard.type("zz")
    expect(tally).to_have_text("No matches")
    fx.get_by_role("searchbox").fill("norm_weight: ")  # It is among the inputs, which are folded.
    expect(found).to_be_in_viewport()


def test_a_search_in_a_picture_opens_only_what_it_found(show, blocks):
    explorer = show(blocks)
    press(explorer, "FX graph")
    fx = pane(explorer, "fx")
    press(fx, "Show as a picture")
    modules = fx.locator(".cl-module title")
    expect(modules.first).to_be_attached()
    before = set(modules.all_text_contents())
    press(fx, "Find")
    explorer.page.keyboard.type("gelu_3: ", delay=30)
    expect(fx.locator(".cl-node.cl-marked", has_text="gelu_3:")).to_be_in_viewport()
    opened = set(modules.all_text_contents()) - before
    assert opened and all(re.search(r"layers\.3(\.6)?$", name) for name in opened)


def rising_edges(picture):
    """Graphviz draws every edge downwards, unless there is a cycle."""
    expect(picture.locator(".cl-edge").first).to_be_attached()
    return picture.locator(".cl-edge").evaluate_all(
        "edges => edges.filter((e) => e.getPointAtLength(0).y > e.getPointAtLength(e.getTotalLength()).y).length"
    )


@pytest.mark.parametrize(("report", "stage"), [("blocks", "FX graph"), ("step", "Prims")])
def test_a_module_that_is_entered_twice_draws_no_cycle(show, request, report, stage):
    explorer = show(request.getfixturevalue(report))
    press(explorer, stage)
    picture = explorer.locator(".cl-pane").last
    press(picture, "Show as a picture")
    assert rising_edges(picture) == 0
    modules = picture.locator(".cl-module [role=button]").filter(has_not_text=re.compile("^Close self▾"))
    while (count := modules.count()) > 0:
        modules.first.dispatch_event("click")
        expect(modules).not_to_have_count(count)
    assert rising_edges(picture) == 0
    expect(picture.locator(".cl-closed", has_text=re.compile(r"(shared|layer) \(2\)"))).to_have_count(1)
    screenshot(explorer, f"twice-{report}")


def test_passes_shows_only_real_changes_and_takes_marks(show):
    def program(x):
        kept = x.sin()
        return (kept * 1).cos() + kept.exp()

    explorer = show(lab.explain(program)(torch.ones(4)))
    more(explorer, "Passes")
    passes = pane(explorer, "passes")
    rows = 0
    for _ in range(int(passes.get_by_role("slider").get_attribute("max"))):
        added, removed = (
            {text.strip() for text in passes.locator(f".cl-{change} .cl-text").all_inner_texts()}
            for change in ("added", "removed")
        )
        assert not added & removed
        rows += len(added)
        passes.get_by_role("slider").press("ArrowRight")
    assert rows > 0
    passes.get_by_role("slider").press("Home")
    pane(explorer, "source").get_by_text("kept = x").click()
    expect(marked(explorer, "passes").filter(has_text="aten.sin")).to_be_visible()
    expect(marked(explorer, "passes").filter(has_text="cos")).to_have_count(0)


def test_loops_and_tiles_link_to_the_source_and_to_each_other(show, step):
    explorer = show(step)
    for name in ("Side by side", "Loops", "Tiles"):
        press(explorer, name)
    pane(explorer, "source").get_by_text("scaled = ").click()
    for name in ("loops", "tiles"):
        expect(marked(explorer, name).filter(has_text="sin(")).to_be_visible()
    marked(explorer, "tiles").filter(has_text="sin(").click()
    expect(marked(explorer, "source").filter(has_text="scaled = ")).to_have_count(1)
    expect(marked(explorer, "source").filter(has_text="hidden = ")).to_have_count(0)
    expect(marked(explorer, "loops").filter(has_text="sin(")).to_be_visible()
    expect(pane(explorer, "tiles").locator(".cl-heading", has_text="blocks=").first).to_be_visible()
    screenshot(explorer, "loops-and-tiles")


def test_guards_take_marks(show, step):
    explorer = show(step)
    more(explorer, "Guards")
    pane(explorer, "source").get_by_text("scaled = ").click()
    expect(marked(explorer, "guards").filter(has_text="scale == 3")).to_be_visible()
    expect(marked(explorer, "guards").filter(has_text="norm.weight")).to_have_count(0)
    marked(explorer, "guards").filter(has_text="scale == 3").click()
    expect(marked(explorer, "source")).to_have_text([re.compile("scaled = ")])


def test_the_call_of_backward_marks_the_backward(show, step):
    explorer = show(step)
    press(explorer, "Side by side")
    pane(explorer, "source").get_by_text("loss.backward").click()
    expect(marked(explorer, "prims").filter(has_text="cos(")).to_be_attached()
    expect(marked(explorer, "prims").filter(has_text="sin(")).to_have_count(0)
    heading = pane(explorer, "cpp").locator(".cl-heading.cl-marked").first
    expect(heading).to_contain_text("backward")
    screenshot(explorer, "backward")
    explorer.page.keyboard.press("Escape")
    pane(explorer, "cpp").locator(".cl-heading", has_text="backward").first.click()
    expect(marked(explorer, "source").filter(has_text="loss.backward")).to_have_count(1)


@pytest.mark.parametrize(("level", "instruction", "other"), [("PTX", "shfl", "sqrt"), ("TTIR", "addf", "sqrt")])
def test_what_triton_makes_takes_marks(show, level, instruction, other):
    pytest.importorskip("triton")

    def program(x):
        total = x.sum(-1, keepdim=True)
        return x.sqrt(), total

    explorer = show(lab.explain(program, target="sm_90")(torch.ones(4, 64)))
    triton = pane(explorer, "triton")
    triton.get_by_label("Level").select_option(label=level)
    pane(explorer, "source").get_by_text("total = ").click()
    expect(marked(explorer, "triton").filter(has_text=instruction).first).to_be_attached()
    expect(marked(explorer, "triton").filter(has_text=re.compile(rf"[\s.]\w*{other}[. ]"))).to_have_count(0)
    explorer.page.keyboard.press("Escape")
    press(triton, "Find")
    triton.get_by_role("searchbox").fill(instruction)
    triton.locator(".cl-match.cl-cursor").click()
    expect(marked(explorer, "source").filter(has_text="total = ")).to_have_count(1)
    expect(triton).not_to_contain_text("// line")
    screenshot(explorer, f"marks-{level.lower()}")


def test_an_absent_gpus_kernels_are_linked_with_those_that_ran(show):
    pytest.importorskip("triton")
    explorer = show(lab.explain(lambda x: x.sin() + x.sqrt(), target="sm_90")(torch.ones(64)))
    for clicked, other in (("cpp", "triton"), ("triton", "cpp")):
        pane(explorer, clicked).locator(".cl-row:not(.cl-heading)", has_text=re.compile(r" = .*sqrt")).last.click()
        expect(marked(explorer, other).filter(has_text=re.compile(r" = .*sqrt")).last).to_be_visible()
        explorer.page.keyboard.press("Escape")


def test_a_cost_marks_every_call_with_the_costliest_in_view(show):
    def program(x, a, b, c):
        small = x @ a
        wide = small.sin() @ b
        return wide.cos() @ c

    report = lab.explain(program)(torch.ones(4, 4), torch.ones(4, 4), torch.ones(4, 8), torch.ones(8, 4))
    products = [step for step in report.measure(60) if step.kind == "library"]
    for product, microseconds in zip(products, (1e4, 1e6, 1e5), strict=True):  # So that the order is known.
        product.median_us = microseconds
    report.measure(0)
    explorer = show(report)
    press(explorer, "Side by side")
    explorer.locator(".cl-advice", has_text="mm").click()
    expect(marked(explorer, "source")).to_have_text([re.compile(name) for name in ("@ a", "@ b", "@ c")])
    expect(pane(explorer, "fuse").get_by_role("option", selected=True)).to_contain_text("wide")


def test_a_kernel_that_is_used_twice_links_to_both_uses(show):
    def program(x, w):
        first = (x @ w).tanh()
        second = (first @ w).tanh()
        return second @ w

    report = lab.explain(program)(torch.ones(4, 4), torch.ones(4, 4))
    assert len([kernel for kernel in report.kernels if kernel.language == "cpp"]) == 1
    explorer = show(report)
    for name in ("first = ", "second = "):
        pane(explorer, "source").get_by_text(name).click()
        code = pane(explorer, "cpp").locator(".cl-row.cl-marked:not(.cl-heading)", has_text="tanh")
        expect(code.first).to_be_attached()
    code.last.click()
    expect(marked(explorer, "source")).to_have_text([re.compile("first = "), re.compile("second = ")])
