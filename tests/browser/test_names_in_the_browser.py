import pytest
from marked_up import FILE_STEM, marked_up_file, name
from playwright.sync_api import expect

from kit.widgets.page import write_page

pytestmark = [pytest.mark.browser, pytest.mark.slow]

STRAY = ".stray, mjx-container, .MathJax"


def open_side_panel(netron, operator):
    netron.locator(".graph-node .node-item-type").filter(has_text=operator).click()
    panel = netron.locator("#sidebar")
    expect(panel).to_contain_text(f"{operator} </script></style><b class=stray>")
    for expander in reversed(panel.get_by_text("+", exact=True).all()):
        expander.click()
    expect(panel).to_contain_text("tensor: float32[batch </script>")
    expect(netron.locator(STRAY)).to_have_count(0)


def test_names_stay_text_and_two_workbenches_keep_apart(lab):
    file, reference = f"{FILE_STEM}.onnx", f"right {FILE_STEM}.onnx"
    marked_up_file(lab.root / file)
    marked_up_file(lab.root / reference, pads=(0, 0, 1, 1))
    lab.page.set_viewport_size({"width": 1280, "height": 4200})
    lab.open(
        f"import kit\nclicks = []\nfirst = kit.Workbench({file!r})\nfirst",
        f"kit.Workbench({file!r})",
        "viewer = first.panel.children[1].children[0].viewer\n"
        "viewer.on_click(clicks.append)\nviewer.colour({})",
        "print(clicks)\nfirst.close()",
    )
    first, bench = (lab.run(cell).locator(".kit-workbench") for cell in (0, 1))
    other, netron = (part.frame_locator("iframe[title=Netron]") for part in (first, bench))
    expect(other.locator(".kit-coloured")).to_have_count(3)
    lab.run(2)
    bench.locator(".kit-finding > button").first.click()
    expect(bench.locator(".kit-finding").first).to_contain_text(name("Concat"))
    expect(netron.locator(".graph-node.select")).to_contain_text("MaxPool")
    expect(netron.locator(".kit-coloured")).to_have_count(3)
    open_side_panel(netron, "Concat")
    expect(other.locator(".kit-coloured")).to_have_count(0)
    expect(other.locator("#sidebar")).not_to_contain_text("Concat")
    expect(lab.page.locator(STRAY)).to_have_count(0)
    expect(lab.run(3)).to_contain_text("[]")
    expect(first).to_have_count(0)

    bench.get_by_placeholder("a file or model that is right").fill(reference)
    bench.get_by_role("button", name="Fix", exact=True).click()
    expect(bench.locator(".kit-outcome")).to_contain_text(name("MaxPool"), use_inner_text=True)
    bench.get_by_role("button", name="Compare layers").click()
    graph = bench.locator(".kit-layer-graph")
    netron = graph.frame_locator("iframe[title=Netron]")
    netron.locator(".kit-coloured .node-item-type").filter(has_text="Mul").click()
    expect(graph.get_by_alt_text(f"Activations of {name('Mul')}")).to_be_visible()
    for frame in lab.page.frames:
        expect(frame.locator(STRAY)).to_have_count(0)

    with lab.context.new_page() as page:
        page.set_content(write_page(lab.root / file).read_text("utf-8"))
        expect(page).to_have_title(file)
        open_side_panel(page.frame_locator("iframe"), "Concat")
        expect(page.locator(STRAY)).to_have_count(0)
