"""Each way for a verdict to go stale or be wrong, and the page's keys. They share one kernel."""

import onnx
import onnx.parser
import pytest
import torch
from playwright.sync_api import expect
from test_main_job import CLIPPED

from kit.targets import target_named

pytestmark = pytest.mark.browser

START = "import kit, time, torch\nbench = kit.Workbench()\nbench"
GRAPH = '<ir_version: 8, opset_import: ["" : 17]> g (float[1,4] x) => (float[1,4] y) {y = %s(x)}'
NET = """from torch import nn
from sign import SIGN
class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
    def forward(self, x):
        return SIGN * super().forward(x)
"""
SLOW = """class Slow(torch.nn.Linear):
    def forward(self, x):
        for _ in range(600 * torch.jit.is_tracing()):
            time.sleep(0.1)
        return super().forward(x)
slow = Slow(4, 2)"""


@pytest.fixture(scope="module")
def window(module_lab):
    module_lab.open(START, name="state.ipynb")
    module_lab.run(0)
    module_lab.context.set_default_timeout(30_000)
    module_lab.page.on("dialog", accept := lambda dialog: dialog.accept())
    yield module_lab
    module_lab.page.remove_listener("dialog", accept)


@pytest.fixture
def bench(window):
    window.execute("bench.unfolded.value = True; bench.form.fill('opset', 17)")  # a quick one
    return window.page.locator(".kit-workbench")


def press(part, name):
    part.get_by_role("button", name=name, exact=True).click()


def verdict(bench):
    return bench.locator(".kit-outcome .kit-badge")


def choose(bench, typed):
    bench.get_by_placeholder("Search").fill(typed)
    bench.get_by_placeholder("Search").press("Enter")
    expect(bench.locator(".kit-line")).to_contain_text(typed)


def upload(window, bench, *files):
    with window.page.expect_file_chooser() as chooser:
        bench.get_by_role("button", name="Upload").click()
    chooser.value.set_files(files)


def test_weights_changed_in_place_and_the_keyboard(window, bench):
    window.execute("mine = torch.nn.Linear(4, 2)")
    choose(bench, "mine")
    bench.locator(".kit-shape input").fill("3x4")
    bench.locator(".kit-shape input").press("Enter")
    expect(verdict(bench)).to_have_text("passed")
    expect(bench.locator(".kit-python")).to_contain_text("3x4:float32")
    expect(bench.locator(".kit-cards")).to_be_hidden()
    expect(bench.get_by_role("button", name="Settings")).to_be_focused()
    window.page.keyboard.press("Enter")
    expect(bench.locator(".kit-cards")).to_be_visible()
    expect(bench.locator(".kit-stale")).to_have_count(0)

    window.execute("mine.weight.data[1, 3] += 1")
    expect(bench.locator(".kit-stale")).to_contain_text("model or data has changed")
    expect(verdict(bench)).to_have_css("text-decoration-line", "line-through")
    window.page.set_viewport_size({"width": 720, "height": 900})
    assert bench.evaluate(CLIPPED) == []
    assert bench.evaluate("page => page.scrollWidth <= page.clientWidth + 1")
    window.page.set_viewport_size({"width": 1280, "height": 900})


def test_uploaded_code_takes_its_checkpoint_and_a_new_helper(window, bench, tmp_path):
    (tmp_path / "sent.py").write_text(NET)
    (tmp_path / "sign.py").write_text("SIGN = 1")
    weights, ema = (torch.nn.Linear(4, 2).state_dict() for _ in range(2))
    torch.save({"model": weights, "ema": ema}, tmp_path / "sent.pt")
    upload(window, bench, *sorted(tmp_path.iterdir(), reverse=True))
    bench.locator(".kit-matches select").select_option("sent.py")
    expect(bench.get_by_placeholder("A checkpoint's path")).to_have_value("sent.pt")
    bench.get_by_label("Prefix").fill("model")
    press(bench, "Export")
    expect(bench.locator(".kit-python")).to_contain_text("weights='sent.pt'")
    expect(bench.locator(".kit-cards")).to_be_hidden()
    with window.page.expect_download() as download:
        press(bench, "Download")
    assert weights["bias"].numpy().tobytes() in download.value.path().read_bytes()

    press(bench, "Settings")
    (tmp_path / "sign.py").write_text("SIGN = -1")
    upload(window, bench, tmp_path / "sign.py")
    expect(bench.locator(".kit-stale")).to_contain_text("code or checkpoint has changed")
    bench.get_by_placeholder("A checkpoint's path").fill("snet.pt")
    bench.get_by_placeholder("A checkpoint's path").press("Enter")
    expect(bench.locator(".kit-error")).to_contain_text("snet.pt")


def test_a_file_its_sizes_its_fix_and_its_steps(window, bench):
    for name, operator in (("own", "Tanh"), ("other", "Relu")):
        onnx.save(onnx.parser.parse_model(GRAPH % operator), window.root / f"{name}.onnx")
    choose(bench, "own.onnx")
    bench.locator(".kit-sizes input").fill("N,4")
    bench.locator(".kit-sizes input").press("Enter")
    press(bench, "Set Batch to dynamic")
    expect(verdict(bench)).to_have_text("passed")
    expect(bench.locator(".kit-outcome")).to_contain_text("x: batch x 4")

    press(bench, "Settings")
    bench.locator(".kit-sizes input").fill("")
    press(bench, "Check")
    press(bench, "Back to the last file")
    expect(verdict(bench)).to_have_text("passed")
    window.page.mouse.move(0, 0)
    onnx.save(onnx.parser.parse_model(GRAPH % "Sin"), window.root / "own.onnx")
    verdict(bench).hover()
    expect(bench.locator(".kit-stale")).to_contain_text("A file has changed")

    bench.get_by_label("Batch", exact=True).fill("")
    bench.get_by_placeholder("a file or model that is right").fill("other.onnx")
    press(bench, "Fix")
    expect(verdict(bench)).to_have_text("failed")
    press(bench, "Time it")
    expect(bench.locator(".kit-step .kit-badge")).to_have_text("failed")


def test_a_size_pins_nothing_and_own_data_is_judged_at_the_files_precision(window, bench):
    graph = GRAPH.replace("[1,4]", "[N,4]") % "Tanh"
    onnx.save(onnx.parser.parse_model(graph), window.root / "free.onnx")
    window.execute("rows = torch.rand(8, 4).numpy()")
    choose(bench, "free.onnx")
    bench.locator(".kit-sizes input").fill("3x4")
    bench.locator("select:visible").filter(has_text="fp16").select_option("fp16")
    press(bench, "Fix")
    expect(verdict(bench)).to_have_text("passed")
    expect(bench.locator(".kit-outcome")).to_contain_text("x: N x 4")
    press(bench, "Your own data")
    bench.get_by_label("Data", exact=True).fill("rows")
    bench.get_by_label("Data", exact=True).press("Enter")
    step = bench.locator(".kit-step .kit-verdict")
    expect(step).to_contain_text("passed")
    expect(step).to_contain_text("fp16")


@pytest.mark.skipif(not target_named("openvino").installed, reason="OpenVINO is not installed")
def test_replace_names_every_file_that_it_would_overwrite(window, bench):
    onnx.save(onnx.parser.parse_model(GRAPH % "Tanh"), window.root / "sent.onnx")
    (window.root / "sent.bin").write_text("mine")
    choose(bench, "sent.onnx")
    press(bench, "Other runtimes")
    bench.get_by_label("Target").select_option("OpenVINO")
    press(bench, "Convert")
    press(bench.locator(".kit-step .kit-form").nth(1), "Save")
    expect(bench.locator(".kit-step .kit-warning")).to_contain_text("exists: sent.bin")


def test_a_large_graph_opens_on_a_part_and_widens(window, bench):
    nodes = " ".join(f'["/part{i // 50}/Neg_{i}"] v{i + 1} = Neg(v{i})' for i in range(600))
    text = f'<ir_version: 8, opset_import: ["": 17]> g (float[4] v0) => (float[4] v600) {{{nodes}}}'
    onnx.save(onnx.parser.parse_model(text), window.root / "long.onnx")
    choose(bench, "long.onnx")
    drawn = window.netron.locator(".graph-node")
    expect(drawn).to_have_count(120)
    bench.get_by_label("Module").select_option("part7")
    expect(drawn).to_have_count(50)
    press(bench, "Widen")
    expect(drawn).to_have_count(150)


def test_a_long_job_shows_its_stage_and_is_cancelled(window, bench):
    window.execute(SLOW)
    choose(bench, "slow")
    press(bench, "Export")
    expect(bench.locator(".kit-progress").first).to_contain_text("Exporting with")
    press(bench, "Cancel")
    expect(bench.locator(".kit-error")).to_contain_text("Interrupted")
    expect(bench.get_by_role("button", name="Export")).to_be_enabled()


def test_after_a_restart_the_page_says_what_to_do(window, bench):
    window.restart()
    before = "part => getComputedStyle(part, '::before')"
    expect(window.page.locator(".kit-workbench.jupyter-widgets-disconnected")).to_be_visible()
    assert "Run its cell again" in bench.evaluate(f"{before}.content")
    assert (
        bench.locator("button.jupyter-widgets-disconnected").first.evaluate(f"{before}.display")
        == "none"
    )
